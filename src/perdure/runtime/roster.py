"""An agent's models, resolved: what the core may know of each, and how to reach it."""

from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from perdure.core.mount import Mount
from perdure.core.request import ModelInfo
from perdure.models.endpoint import Endpoint
from perdure.models.model import Model


def model_ids(models: Sequence[Model]) -> list[str]:
    """Labels, numbered where one name is served from several places."""
    labels = [model.label for model in models]
    counts = [labels[: index + 1].count(label) for index, label in enumerate(labels)]
    return [label if n == 1 else f"{label}#{n}" for label, n in zip(labels, counts, strict=True)]


class Roster:
    """Building one blocks, since it may read the catalogue or load a local model."""

    def __init__(self, models: Sequence[Model], mount: Mount) -> None:
        own = {part.name: cast(Sequence[Model], part.models) for part in mount.components}
        every = [*models, *(model for side in own.values() for model in side)]
        infos: dict[Model, ModelInfo] = {}
        self.endpoints: dict[str, Endpoint] = {}
        distinct = list(dict.fromkeys(every))
        for model, model_id in zip(distinct, model_ids(distinct), strict=True):
            info, self.endpoints[model_id] = model._resolve()
            infos[model] = replace(info, id=model_id)
        self.main = [infos[model] for model in dict.fromkeys(models)]
        self.by_component = {name: [infos[model] for model in side] for name, side in own.items()}
        for part in mount.components:
            part.check(self.main, self.by_component[part.name])
