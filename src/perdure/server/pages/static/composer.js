// Writing and sending a message. It stays in the box until the server has it.

import { call } from "./actions.js";
import { fits, onFiles } from "./dropping.js";
import { toEnd } from "./live.js";
import { byId, on, refresh, toast } from "./page.js";

const form = byId("composer");
const [text, model] = [byId("text"), byId("model")];
const chosen = new Map(); // files, by their chips
const typedKey = () => `perdure-typed ${form.dataset.user} ${location.pathname}`;
let unconfirmed; // a message that may have arrived, and must keep its id if it is sent again

function changed() {
  form.classList.toggle("filled", Boolean(text.value.trim() || chosen.size));
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
  if (text.value) sessionStorage.setItem(typedKey(), text.value);
  else sessionStorage.removeItem(typedKey());
}

function choose(files) {
  for (const file of files) {
    if (!fits([...chosen.values(), file])) continue;
    const chip = byId("choice").content.firstElementChild.cloneNode(true);
    chip.querySelector("span").textContent = file.name;
    chip.querySelector("button").ariaLabel = `Remove ${file.name}`;
    chosen.set(byId("chosen").appendChild(chip), file);
  }
  text.focus();
  changed();
}

function unchoose(chip) {
  chosen.delete(chip);
  chip.remove();
}

function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: reader.result.split(",").at(-1) });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach files, not folders.`));
    reader.readAsDataURL(file);
  });
}

function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12)); // randomUUID needs HTTPS
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function send(steer) {
  if (text.readOnly || !form.classList.contains("filled")) return;
  const files = new Map(chosen);
  text.readOnly = true;
  try {
    const attachments = await Promise.all([...files.values()].map(encoded));
    const message = { text: text.value, model: model.value || null, steer, attachments };
    const content = JSON.stringify(message);
    if (unconfirmed?.content !== content) unconfirmed = { content, id: newId() };
    await call("POST", form.dataset.messages, { ...message, message_id: unconfirmed.id });
    [unconfirmed, text.value] = [undefined, ""];
    for (const chip of files.keys()) unchoose(chip);
  } catch (error) {
    return toast(error.message);
  } finally {
    text.readOnly = false;
    changed();
  }
  toEnd();
  history.replaceState(null, "", form.dataset.thread);
  if (byId("content").dataset.seq === "0") refresh().catch(() => location.reload());
}

text.addEventListener("input", changed);
text.addEventListener("keydown", (event) => {
  const byThumb = matchMedia("(pointer: coarse)").matches; // which has no Shift for a new line
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || byThumb) return;
  event.preventDefault();
  send(event.ctrlKey || event.metaKey);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  send(false);
  text.focus();
});
model.addEventListener("change", () => localStorage.setItem("perdure-model", model.value));
on("click", "#steer", () => send(true));
on("click", "#chosen button", (button) => {
  unchoose(button.parentElement);
  choose([]);
});
on("click", "[data-suggestion]", (button) => {
  const typed = text.value.trim();
  text.value = [typed, button.textContent].filter(Boolean).join("\n");
  choose([]);
  if (!typed) send(false);
});
onFiles(choose);

model.value = localStorage.getItem("perdure-model") ?? "";
if (model.selectedIndex < 0) model.value = "";
text.value ||= sessionStorage.getItem(typedKey()) ?? "";
changed();
