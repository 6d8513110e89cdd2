"""`gricean predict-referent`: forced-choice predictions from a saved association matrix."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .output import Format, FormatOption, write_table

if TYPE_CHECKING:
    import pandas as pd

    from ..referents.files.choice_trials import ChoiceTrials
    from ..referents.predict import TrialPriors
    from ..referents.validation import ListenerOptions

_MAX_NOTES = 10


def run_predict_referent(
    matrix_file: Annotated[Path, Argument(help="A row for each word and a column for each object.")],
    word: Annotated[str | None, Argument(help="The word heard.")] = None,
    objects: Annotated[list[str] | None, Argument(help="The candidates.")] = None,
    trials: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A table of trials, in place of WORD and OBJECTS, with the columns word and candidates "
            "(separated by spaces), and optionally prior and chosen.",
        ),
    ] = None,
    index_base: Annotated[
        int | None,
        Option(min=0, max=1, help="Read chosen as an index into the candidates, which starts at this value."),
    ] = None,
    prior: Annotated[str | None, Option(help='A weight for each candidate, such as "1 0 1".')] = None,
    pragmatic: Annotated[
        bool, Option("--pragmatic", help="Consider the other words that the speaker could have used.")
    ] = False,
    threshold: Annotated[float | None, Option(help="Make entries at or above this 1, and others 0.")] = None,
    rsa_alpha: Annotated[float | None, Option(help="The speaker's rationality.  [default: 3]")] = None,
    depth: Annotated[int | None, Option(help="The listener's level of reasoning.  [default: 1]")] = None,
    d: Annotated[float | None, Option("--d", "-d", help="Raise the entries to this power.")] = None,
    header: Annotated[bool | None, Option(help="Whether the matrix's first row names the objects.")] = None,
    row_labels: Annotated[bool | None, Option(help="Whether its first column names the words.")] = None,
    decimal: Annotated[str | None, Option(metavar="[.|,]", help="Its decimal mark.")] = None,
    encoding: Annotated[str | None, Option(help="If not UTF-8, UTF-16 or Windows-1252.")] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Predict which object a word refers to, from an association matrix.

    The matrix may come from R, pandas or a spreadsheet; its layout needs options only if an error asks for
    them. Words and objects are labels, and an axis without labels is labelled 1 to n.

    An exported matrix does not carry the learner's ch_dec, which R passes as d when it scores a test. To get
    the same predictions, give that value as --d.
    """
    if (trials is None) == (word is None) or (word is not None and not objects):
        raise ValueError(
            "Give either a word and its candidates, as in 'matrix.csv dax cup dog', or --trials FILE."
        )
    if trials is None and index_base is not None:
        raise ValueError("--index-base applies only to the column 'chosen' of --trials FILE.")
    options: ListenerOptions = {"pragmatic": pragmatic, "threshold": threshold, "d": d}
    if rsa_alpha is not None:
        options["rsa_alpha"] = rsa_alpha
    if depth is not None:
        options["depth"] = depth

    import pandas as pd

    from .. import referents
    from ..referents.files.choice_trials import parse_priors, read_choice_trials

    m = referents.read_matrix(
        matrix_file, header=header, row_labels=row_labels, decimal=decimal, encoding=encoding
    )
    weights = None if prior is None else parse_priors([prior], lambda _: "--prior")[0]
    if not pragmatic and (rsa_alpha, depth) != (None, None):
        _print_note("--rsa-alpha and --depth have no effect without --pragmatic.")
    with warnings.catch_warnings():
        # `_report_novel_labels` covers every novel label, including those that would cause a warning.
        warnings.simplefilter("ignore", referents.NovelLabelWarning)
        if trials is not None:
            choice_trials = read_choice_trials(trials, m, encoding, index_base)
            if choice_trials.priors is not None and prior is not None:
                raise ValueError(f"{trials} has a column of priors. Remove either that column or --prior.")
            _predict_trials(m, choice_trials, choice_trials.priors or weights, options, format)
        elif objects:
            probs = referents.predict_referent(m, word, objects, weights, **options)
            _report_novel_labels(m, [str(word)], objects)
            write_table(pd.DataFrame({"object": objects, "probability": probs}), format)


def _predict_trials(
    m: "pd.DataFrame",
    trials: "ChoiceTrials",
    prior: "TrialPriors | None",
    options: "ListenerOptions",
    format: Format,
) -> None:
    import numpy as np

    from ..referents.predict import compute_trial_log_probs
    from ..referents.validation import validate_options

    table, candidates = trials.table, trials.candidates
    padded_log_probs = np.asarray(
        compute_trial_log_probs(m, table["word"], candidates, prior, validate_options(**options))
    )
    _report_novel_labels(m, table["word"], [item for row in candidates for item in row])
    table["candidates"] = candidates
    table["probabilities"] = [
        probs[: len(row)] for probs, row in zip(np.exp(padded_log_probs).tolist(), candidates, strict=True)
    ]
    if "chosen" not in table:
        return write_table(table, format)

    is_unanswered = (table["chosen"] == "").to_numpy()
    log_likelihoods = [
        np.logaddexp.reduce(log_probs[: len(row)][[item == chosen for item in row]])
        for chosen, row, log_probs in zip(table["chosen"], candidates, padded_log_probs, strict=True)
    ]
    log_likelihoods = np.where(is_unanswered, np.nan, log_likelihoods)
    for mask, description in [
        (is_unanswered, "no choice, so the log-likelihood omits them"),
        (np.isneginf(log_likelihoods), "a choice of probability 0 under the matrix and the prior"),
    ]:
        if mask.any():
            _print_note(
                f"{mask.sum()} of the trials (first: line {table.index[mask][0]}) have {description}."
            )
    write_table(table.assign(p_chosen=np.exp(log_likelihoods), log_likelihood=log_likelihoods), format)
    summary = f"Log-likelihood of {(~is_unanswered).sum()} choices: {np.nansum(log_likelihoods):.6f}"
    typer.echo(summary, err=format is not Format.TABLE)


def _report_novel_labels(m: "pd.DataFrame", words: Iterable[str], objects: Iterable[str]) -> None:
    from ..referents.lookup import make_labelled_axis

    for kind, index, items in [("word", m.index, words), ("object", m.columns, objects)]:
        axis = make_labelled_axis(index)
        novel_labels = [item for item in dict.fromkeys(items) if item not in axis]
        for label in novel_labels[:_MAX_NOTES]:
            _print_note(
                f"the {kind} {label!r} is not in the matrix, so it counts as novel. "
                f"Nearest: {axis.find_closest_label(label)!r}."
            )
        if len(novel_labels) > _MAX_NOTES:
            _print_note(f"{len(novel_labels) - _MAX_NOTES} more {kind}s are novel.")


def _print_note(message: str) -> None:
    typer.echo(f"Note: {message}", err=True)
