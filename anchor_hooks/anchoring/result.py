"""What `ah.anchor` gives, and its folder."""

from dataclasses import dataclass, replace
from typing import cast

import transformers
import xarray as xr
from torch import Tensor

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.export import write_folder
from anchor_adapters.io.container import Format
from anchor_adapters.io.files import Location, PathLike, reading
from anchor_adapters.io.values import decode, encode
from anchor_hooks.subspaces.origin import Origin
from anchor_hooks.subspaces.subspace import Subspace

ANCHORING_FORMAT = Format("anchoring", version=1)
FILE_NAME = "anchoring.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Anchored[AnyModel: Model]:
    """A model with concepts on known axes. Print it to see how it did.

    For the `effect`, positive and negative lines are followed by the same words, which the model wrote. The difference
    in the logits on the fitted lines is the read-out with which the held-out ones are scored. It is a signed mean, so
    errors in both directions cancel. The text for the `kl` may hold the concept too.

    The axes mean nothing in the original model, which `subspace` therefore refuses.

    Args:
        model: The new model, of the kind that was given: an adapter for an adapter, and for a PEFT model a plain one.
        subspace: The axes, one row for each concept, each pointing to its positive side. It holds at every slice.
        results: The check on held-out data, by `concept` and `state`: the new model unedited (`"anchored"`), with the
            concept projected out (`"projected"`), and the original under `"LEACE"`. `effect` is the concept's effect on
            the predictions as a share of the original's, and `kl` is from the original, on ordinary text.
        history: The `kl` of each `reach` that was tried. More reach removes more from words unlike the examples, and
            disturbs more. Its attributes are `chosen_reach` and the budget, `max_kl`.
    """

    model: AnyModel
    subspace: Subspace
    results: xr.Dataset
    history: xr.Dataset

    @property
    def axes(self) -> dict[str, Subspace]:
        """Each concept's own axis, by its name."""
        return axes_by_name(self.subspace, self.results.concept.values.tolist())

    def save(self, folder: PathLike) -> None:
        """Write a folder that plain `transformers` loads, and in which `Anchored.open` finds the rest as well.

        Args:
            folder: A new or empty folder. After a failure it is as it was.
        """
        tensors: dict[str, Tensor] = {}
        document = {
            "subspace": encode(self.subspace, tensors),
            "results": self.results.to_dict(),
            "history": self.history.to_dict(),
        }
        write_folder(adapt(self.model), folder, None, {FILE_NAME: ANCHORING_FORMAT.pack(document, tensors)})

    @staticmethod
    def open(folder: PathLike) -> Anchored[Model]:
        """Open what `save` wrote. The model is a `transformers` one, adapted with its tokenizer if it had one.

        Args:
            folder: A local folder.
        """
        location = Location.of(folder)
        with reading(location / FILE_NAME), (location / FILE_NAME).on_disk() as file:
            document, tensors = ANCHORING_FORMAT.read(file)
            subspace = decode(document["subspace"], tensors)
            if not isinstance(subspace, Subspace):
                raise AnchorHooksError("it holds no subspace.")
            results, history = (xr.Dataset.from_dict(document[name]) for name in ("results", "history"))
        with reading(location):
            model = _load_model(location)
            subspace.check_origin(Origin.of(adapt(model)))
        return Anchored(model, subspace, results, history)

    def __repr__(self) -> str:
        table = self.results[["effect", "kl"]].to_dataframe(["concept", "state"])
        formats = {"effect": "{:.1%}".format, "kl": "{:.4f}".format}
        return f"Anchored({adapt(self.model).name})\n{table.to_string(formatters=formats)}"


class AnchoringError(AnchorHooksError):
    """The new model failed its own check.

    Args:
        message: What failed.
        anchored: The result, for a look at what went wrong.
    """

    def __init__(self, message: str, anchored: Anchored | None = None) -> None:
        super().__init__(message)
        self.anchored = anchored


def axes_by_name(subspace: Subspace, names: list[str]) -> dict[str, Subspace]:
    """Each row of a subspace as one of its own."""
    rows = zip(names, subspace.basis.split(1), strict=True)
    return {name: replace(subspace, basis=row, dual=row, label=f"anchored {name}") for name, row in rows}


def _load_model(folder: Location) -> Model:
    if not folder.is_local:
        raise AnchorHooksError("transformers loads only local folders. Download it first.")
    try:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder.path, output_loading_info=True)
        has_tokenizer = folder.fs.exists((folder / "tokenizer_config.json").path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path) if has_tokenizer else None
    except Exception as error:  # transformers and its libraries have many kinds
        raise AnchorHooksError(f"transformers can't load it ({error}). Get a fresh copy.") from error
    model, loading = cast(tuple[transformers.PreTrainedModel, dict[str, set[str]]], loaded)
    if loading["missing_keys"]:  # which transformers has filled at random
        raise AnchorHooksError(f"its weights lack {min(loading['missing_keys'])}. Get a fresh copy.")
    return model if tokenizer is None else adapt(model, tokenizer)
