"""`seqbayes fit`"""

import sys

from seqbayes.cli import options
from seqbayes.cli.options import Format
from seqbayes.cli.terminal import printing, show, tabulate, tell, wrap


def fit(scenario: options.ScenarioName, data: options.DataOption = None, form: options.FormatOption = None) -> None:
    """Find the best-fitting values of the unknowns, by maximum likelihood (mle) and with the priors (map)."""
    from seqbayes.scenario.fitting import fit_table
    from seqbayes.tables import write_table

    plan = options.load(scenario)
    table, notes = fit_table(plan, plan.source.arrange(plan.source.read(data)))
    if form is None or form == Format.table:
        shown = table if plan.models[0].name else table.drop("model")
        show([*wrap(plan.title), "", *tabulate(shown)])
    else:
        with printing(sys.stdout) as out:
            write_table(table, out, "csv" if form == Format.csv else "jsonl")
    for note in notes:
        tell(f"Note: {note}")
