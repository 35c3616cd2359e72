"""The command line: arguments in, text out. Bad input exits 2 with one message, never a traceback."""

import gc
import io
import os
import sys

import typer

from seqbayes.cli.catalogue import list_scenarios, new
from seqbayes.cli.check import check
from seqbayes.cli.fit import fit
from seqbayes.cli.run import run
from seqbayes.cli.terminal import tell
from seqbayes.errors import SeqbayesError

app = typer.Typer(
    help="Sequential Bayesian filtering. Start with: seqbayes run concrete",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run)
app.command("fit")(fit)
app.command("check")(check)
app.command("list")(list_scenarios)
app.command("new")(new)
gc.freeze()  # what was imported is never garbage, and looking through it takes a tenth of a short run


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="seqbayes")
    except (SeqbayesError, OSError, MemoryError) as error:
        tell(f"Error: {str(error) or 'there is not enough memory. Run fewer rows at a time, or use --latest.'}")
        sys.exit(2)
    except Exception as error:
        if os.environ.get("SEQBAYES_DEBUG"):
            raise
        tell(f"Error: a fault in seqbayes ({error!r}). Set SEQBAYES_DEBUG=1 to see where, and please report it.")
        sys.exit(1)
