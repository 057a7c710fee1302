// Not a module, since it must run before the first paint.
document.documentElement.dataset.theme = localStorage.getItem("perdure-theme") ?? "";
