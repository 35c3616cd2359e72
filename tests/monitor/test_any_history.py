"""Whatever happens to the rows, and however they come, the state equals one clean run of the rows as they now are."""

import tempfile
import warnings
from pathlib import Path

from fleet_examples import assert_same
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import seqbayes as sb

# Order matters here even among ties: an event halves the level, and the alert holds until it clears.
MODEL = """
[data]
key = "site"
time = "t"
id = "id"
join = "sites.csv"
where = "size != void"
on_bad = "skip"
[prior]
x = "Normal(mean=usual, sd=2)"
[[predict]]
x = "RandomWalk(sd={sd})"
[[predict]]
when = "size == 2"
x = "Normal(mean=x / 2, sd=0.1)"
[[update]]
value = "y"
dist = "Normal(mean=x, sd=1)"
[[alert]]
name = "high"
when = "mean(x) > 2"
clear = "mean(x) < 0"
"""
CELLS = {
    "site": st.sampled_from(["a", "007", "7"]),
    "t": st.integers(0, 4),
    "size": st.sampled_from([1, 1, 2, 2, 3, 4]),
    "y": st.sampled_from([-3, 0.5, 1.25, 6, None, "oops"]),
}
CONTENTS = st.fixed_dictionaries(CELLS)


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.folder, self.monitor = Path(self.scratch.name), None
        self.rows = {0: {"id": 0, "site": "a", "t": 2, "size": 1, "y": 1}}
        self.next_id = 1
        self.reopen(sd=1, usual=0, void=3)
        self.send(list(self.rows.values()))

    def teardown(self):
        self.monitor.close()
        self.scratch.cleanup()

    def send(self, rows, snapshot=False):
        self.rows |= {row["id"]: row for row in rows}
        with warnings.catch_warnings(action="ignore"):
            return self.monitor.sync(list(self.rows.values())) if snapshot else self.monitor.add(rows)

    def pick(self, data):
        """Any row but the first, which keeps the data from being empty."""
        return self.rows[data.draw(st.sampled_from(list(self.rows)[1:]))]

    @rule(sd=st.sampled_from([1, 0.3]), usual=st.sampled_from([0, 3]), void=st.sampled_from([3, 4]))
    def reopen(self, sd, usual, void):
        if self.monitor:
            self.monitor.close()
        (self.folder / "sites.csv").write_text(f"site,usual,void\na,{usual},3\n007,1,{void}\n7,2,4\n")
        (self.folder / "model.toml").write_text(MODEL.format(sd=sd))
        self.scenario = sb.Scenario.load(self.folder / "model.toml")
        self.monitor = sb.Monitor(self.scenario, self.folder / "state.db")

    @rule()
    def kill(self):
        self.monitor._synchroniser.store.close()  # with no last word
        self.monitor = sb.Monitor(self.scenario, self.folder / "state.db")

    @rule(contents=st.lists(CONTENTS, min_size=1, max_size=4), snapshot=st.booleans())
    def append(self, contents, snapshot):
        self.send([{"id": self.next_id + i, **each} for i, each in enumerate(contents)], snapshot)
        self.next_id += len(contents)

    @precondition(lambda self: len(self.rows) > 1)
    @rule(
        data=st.data(), columns=st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=3), snapshot=st.booleans()
    )
    def edit(self, data, columns, snapshot):
        self.send([self.pick(data) | {column: data.draw(CELLS[column])} for column in columns], snapshot)

    @precondition(lambda self: len(self.rows) > 1)
    @rule(data=st.data())
    def delete(self, data):
        del self.rows[self.pick(data)["id"]]
        self.send([], snapshot=True)

    @rule(data=st.data(), snapshot=st.booleans())
    def resend(self, data, snapshot):
        rows = data.draw(st.lists(st.sampled_from(list(self.rows.values())), min_size=1, max_size=4))
        assert self.send(rows, snapshot).is_empty()

    @invariant()
    def equals_one_clean_run(self):
        with warnings.catch_warnings(action="ignore"):
            clean = self.scenario.run(list(self.rows.values()), latest=True).table
        kept = self.monitor.latest()
        assert_same(*(table.with_columns(table["warning"].is_null()) for table in (kept, clean)))


TestFleet = Fleet.TestCase
TestFleet.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=15)
