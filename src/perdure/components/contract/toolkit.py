"""Helpers that components share: for text, JSON, secrets, files, schemas and blocking calls."""

from perdure.components.contract.tools import (
    MAY_HAVE_RUN,
    UnreadableResult,
    failure_result,
    unusable_file,
)
from perdure.core import exact_json
from perdure.core.attempts import BLAMELESS, OVERFLOW, REJECTED, is_set_aside
from perdure.core.component import ResultNotSaved
from perdure.core.error_boundary import ComponentError
from perdure.core.event import ERASED
from perdure.core.events import end_key
from perdure.core.exact_json import LongNumber, long_numbers, replace_long
from perdure.core.log import spell_out
from perdure.core.machine import over_budget
from perdure.core.meaning import STORE_MEANING, WORDS_ONLY, Embeds, Meaning
from perdure.core.mount import require_same_output
from perdure.core.spending import MEASURES, PeriodLimit
from perdure.core.text import (
    MAX_JSON_DEPTH,
    clean,
    clean_json,
    clip,
    counted,
    describe,
    did_you_mean,
    estimate_generously,
    estimate_tokens,
    excerpt,
    fair_share,
    needs_extra,
    one_line,
    parse_json,
    start_of,
)
from perdure.core.thread import NO_ANSWER
from perdure.core.view import WHOLE_PROMPT
from perdure.models import schemas
from perdure.models.attachments import Attachment, PreparedFiles, files_over_limit, prepare, sniff
from perdure.models.embedder import Embedder, as_embedder
from perdure.models.exact_numbers import with_exact_numbers
from perdure.models.model import Models, as_models
from perdure.models.providers import IMAGES, is_http
from perdure.models.schemas import Schema, as_meant, map_long_numbers, untitled
from perdure.redaction import (
    HIDDEN,
    find_secrets,
    holds_secret,
    mask,
    mask_detected,
    mask_values,
    redactor,
)
from perdure.runtime.objects import load
from perdure.runtime.request_encoder import ATTACHMENT_MISSING
from perdure.runtime.turn_scopes import context_outside_a_turn
from perdure.runtime.user_functions import credential_from, names_turn_context, parameters_of
from perdure.store.objects import ObjectLost
from perdure.store.search.identifiers import identifiers_in
from perdure.store.search.terms import significant_terms, significant_terms_in_order
from perdure.system import dates
from perdure.system.clock import now_ms
from perdure.system.concurrency import in_thread, wake
from perdure.system.timezones import local_day, span_ms
from perdure.system.user_code import MaskedTraceback, describe_without_text, is_interruption
from perdure.visibility.allowed import SKILL_TASK, for_end_user
from perdure.visibility.bylines import byline, day
from perdure.visibility.viewer import as_shown, search_shown

__all__ = [
    "ATTACHMENT_MISSING",
    "BLAMELESS",
    "ERASED",
    "HIDDEN",
    "IMAGES",
    "MAX_JSON_DEPTH",
    "MAY_HAVE_RUN",
    "MEASURES",
    "NO_ANSWER",
    "OVERFLOW",
    "REJECTED",
    "SKILL_TASK",
    "STORE_MEANING",
    "WHOLE_PROMPT",
    "WORDS_ONLY",
    "Attachment",
    "ComponentError",
    "Embedder",
    "Embeds",
    "LongNumber",
    "MaskedTraceback",
    "Meaning",
    "Models",
    "ObjectLost",
    "PeriodLimit",
    "PreparedFiles",
    "ResultNotSaved",
    "Schema",
    "UnreadableResult",
    "as_embedder",
    "as_meant",
    "as_models",
    "as_shown",
    "byline",
    "clean",
    "clean_json",
    "clip",
    "context_outside_a_turn",
    "counted",
    "credential_from",
    "dates",
    "day",
    "describe",
    "describe_without_text",
    "did_you_mean",
    "end_key",
    "estimate_generously",
    "estimate_tokens",
    "exact_json",
    "excerpt",
    "failure_result",
    "fair_share",
    "files_over_limit",
    "find_secrets",
    "for_end_user",
    "holds_secret",
    "identifiers_in",
    "in_thread",
    "is_http",
    "is_interruption",
    "is_set_aside",
    "load",
    "local_day",
    "long_numbers",
    "map_long_numbers",
    "mask",
    "mask_detected",
    "mask_values",
    "names_turn_context",
    "needs_extra",
    "now_ms",
    "one_line",
    "over_budget",
    "parameters_of",
    "parse_json",
    "prepare",
    "redactor",
    "replace_long",
    "require_same_output",
    "schemas",
    "search_shown",
    "significant_terms",
    "significant_terms_in_order",
    "sniff",
    "span_ms",
    "spell_out",
    "start_of",
    "untitled",
    "unusable_file",
    "wake",
    "with_exact_numbers",
]
