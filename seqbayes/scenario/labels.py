"""Read `[labels]`: the words and units that plots and the report show in place of names."""

from seqbayes.dist.counts import states_of
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import label_text
from seqbayes.plots.text import Glossary
from seqbayes.scenario import schema
from seqbayes.scenario.language import blaming
from seqbayes.scenario.model import Model
from seqbayes.scenario.reports import summary_columns
from seqbayes.scenario.rows import Source
from seqbayes.tables.header import folded
from seqbayes.tables.options import joint_name

_LONGEST = 200


def read_labels(document: schema.Document, models: tuple[Model, ...], source: Source) -> Glossary:
    """The labels as given, and under each other name by which the same thing may be shown."""
    names = {*source.unknowns, *source.other_names, *summary_columns(models), *(each.name for each in document.alert)}
    names |= {"step", "time", *["model"] * bool(document.model)}
    columns = [*source.places, *source.options.time]
    headers = set(map(folded, columns))
    given = {name: " ".join(text.split()) for name, text in document.labels.items()}
    for name, text in given.items():
        with blaming(source.file, f"labels.{name}"):
            if name not in names and folded(name) not in headers:
                near = suggest(name, sorted({*names, *columns}))
                raise ModelError(f'"{shorten(name)}" is no unknown, report or column in use. {near} Or remove it.')
            if not 0 < len(text) <= _LONGEST:
                raise ModelError(f"the label has {len(text):,} characters. Give from 1 to {_LONGEST}, or remove it.")
    # A header matches in any case, but the unknown `x` is not the column `X`.
    of_columns = {folded(name): text for name, text in given.items() if name not in names}
    implied = {name: of_columns[folded(name)] for name in set(source.places) - names if folded(name) in of_columns}
    if len(parts := source.options.time) > 1:  # the one column that they make goes by the first with a label
        labelled = {folded(name): text for name, text in given.items()}
        for text in [labelled[part] for part in map(folded, parts) if part in labelled][:1]:
            implied.setdefault(joint_name(parts), text)
    return Glossary(implied | _of_summaries(given, models) | _of_values(given, document, models) | given)


def _of_summaries(given: dict[str, str], models: tuple[Model, ...]) -> dict[str, str]:
    """`NAME_mean`, `NAME_sd` and `NAME_STATE` take the words of their unknown."""
    endings = [("model", model.name) for model in models if model.name]
    for model in models:
        states = states_of(model.priors)
        endings += [(name, label_text(each)) for name in model.priors for each in states.get(name, ("mean", "sd"))]
    return {f"{name}_{ending}": f"{given[name]}: {ending}" for name, ending in endings if name in given}


def _of_values(given: dict[str, str], document: schema.Document, models: tuple[Model, ...]) -> dict[str, str]:
    """An observed value that has a `[let]` name is shown as its expression."""
    first = models[0]
    blocks = document.model.get(first.name, schema.Rival()).update or document.update
    written = ((block.value.strip(), update.value) for block, update in zip(blocks, first.updates, strict=False))
    return {str(value): given[name] for name, value in written if name in given}
