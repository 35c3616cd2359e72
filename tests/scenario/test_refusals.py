"""Bad input gets one of the project's errors, which names the place, the value and the remedy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenario_texts import drifting, level, model, rate

import seqbayes as sb

COIN = model("Categorical({'fair': 0.5, 'bent': 0.5})", "Bernoulli(p=0.9 if x == 'bent' else 0.5)")
DOUBLING = "[let]\na0 = 'x'\n" + "".join(f"a{i + 1} = 'a{i} + a{i}'\n" for i in range(60))

MODELS = {
    "table": (level().replace("[prior]", "[priors]"), '"priors"', 'Did you mean "prior"'),
    "key": (level().replace("value =", "valeu ="), "update[1]", 'Did you mean "value"'),
    "missing key": (level().replace('value = "y"', ""), "update[1].value", "missing"),
    "single brackets": (level().replace("[[update]]", "[update]"), "update", "double brackets"),
    "not TOML": ("[prior]\nx = Normal(mean=0)", "line 2", "quotes"),
    "quotes in quotes": (level('col("y (mm)")'), "not valid TOML", "single"),
    "no prior": ("title = 'nothing'", "prior", "no unknowns"),
    "unit": (level(data='unit = "decade"'), "data.unit", "decade", "week"),
    "type": (level(more='[belief]\nparticles = "many"'), "belief.particles", "whole number"),
    "family": (level().replace("Normal(mean=0", "Gaussian(mean=0"), "prior.x", "Gaussian", "Normal"),
    "argument": (level().replace("sd=1", "std=1", 1), "prior.x", '"std"', '"sd"'),
    "positional": (level().replace("mean=0, sd=1", "0, 1"), "prior.x", "Normal(mean=..., sd=..."),
    "domain": (rate().replace("shape=2", "shape=-2"), "prior.x", "shape", "-2"),
    "later unknown": ('[prior]\na = "Normal(mean=b, sd=1)"\nb = "Flat()"', "prior.a", "List it first"),
    "cycle": (level(more="[let]\na = 'b'\nb = 'a + 1'"), "let.", "by itself"),
    "explosion": (level(more=DOUBLING), "let.a", "limit"),
    "state": (COIN.replace("== 'bent'", "== 'bnet'"), "update[1].dist", 'Did you mean "bent"'),
    "mover": (drifting().replace('x = "Random', 'z = "Random'), "predict[1]", '"z" is not an unknown'),
    "unknown in a value": (level("y - x"), "update[1].value", '"x" is an unknown'),
    "bare unknown": (level(more='[report]\nr = "x + 1"'), "report.r", "mean"),
    "query": (level(more='[report]\nr = "maen(x)"'), "report.r", 'Did you mean "mean"'),
    "quantile": (level(more='[report]\nr = "quantile(x)"'), "report.r", "quantile(q, p)"),
    "not a condition": (level(more='[report]\nr = "prob(x + 1)"'), "report.r", "condition"),
    "two columns": (level(more='[report]\nx_sd = "sd(x)"'), "report.x_sd", "two columns"),
    "join without key": (level(data='join = "a.csv"'), "data.join", "data.key"),
}
DATA = {
    "column": (rate(), "y,kms\n1,1", "update[1].dist", '"km"', "kms"),
    "let": (level(more="[let]\nnoise = 1").replace("x, sd=1", "x, sd=nosie"), "y\n1", 'Did you mean "noise"'),
    "header with a hyphen": (level("nitrate-N"), "Nitrate-N\n1", "col('Nitrate-N')"),
    "header with a unit": (level("y [mm]"), "y [mm]\n1", "col('y [mm]')"),
    "clash": (level(), "y,X\n1,1", "both an unknown and a column"),
    "text": (level(), "y\n1\n4 MPa", 'line 3, column "y"', "4 MPa"),
    "yes for 1": (COIN, "y\nYes", "line 2", "{'yes': 1, 'no': 0}[y]"),
    "negative drift": (drifting().replace("Walk(sd=1", "Walk(sd=s"), "y,s\n1,1\n1,-2", "line 3", "predict[1]", "-2"),
    "non-detect": (level(), "y\nND", "line 2", "limit"),
    "blank exposure": (rate(), "y,km\n1,1\n2,", 'line 3, column "km"', "blank"),
    "negative exposure": (rate(), "y,km\n1,1\n2,-1", "line 3", "impossible"),
    "bound as exposure": (rate(), "y,km\n2,<1", "line 2", "bound"),
    "blank limit": (level("below(y)"), "y,n\n,1", "line 2", "blank"),
    "blank comparison": (level(data='where = "n < 3"'), "y,n\n1,1\n1,", 'line 3, column "n"'),
    "blank in a query": (level(more='[report]\nr = "prob(x > n)"'), "y,n\n1,", 'line 2, column "n"'),
    "text in a report": (level(more='[report]\nr = "2 * n"'), "y,n\n1,two", "line 2", "two"),
    "log of a negative": (level("log(y)"), "y\n-1", "line 2", "log(y)"),
    "no entry": (level("{'a': 1}[y]"), "y\na\nb", "line 3", '"b"'),
    "fraction": (rate(), "y,km\n1.5,1", "line 2", "1.5", "whole"),
    "count": (level(more='count = "n"'), "y,n\n1,0.5", "line 2", "count"),
    "impossible, out of order": (COIN.replace("[data]", '[data]\ntime = "t"'), "t,y\n2,1\n1,2", "line 3", "impossible"),
    "before the start": (drifting(data='time = "t"\nstart = 5'), "t,y\n4,1", "line 2", "data.start"),
    "start of another kind": (drifting(data='time = "t"\nstart = 5'), "t,y\n2024-01-31,1", "data.start", "dates"),
    "day counts": (drifting(data='time = "t"\nunit = "year"'), "t,y\n45335,1", "day counts"),
    "blank key": (level(data='key = "k"'), "k,y\na,1\n,2", "line 3", "blank"),
    "one id, two rows": (level(data='id = "n"'), "n,y\n1,3\n1,4", "line 3", "line 2"),
    "prior that varies": (level(data='key = "k"').replace("mean=0", "mean=m"), "k,m,y\na,1,1\na,2,1", "line 3", '"m"'),
    "nothing left": (level(data='where = "y > 5"'), "y\n1", "no rows", "data.where"),
    "half a step ahead": (drifting(more='[report]\nr = "sd(x, ahead=0.5)"'), "y\n1", "report.r", "whole"),
    "percent": (level(more='[report]\nr = "quantile(x, 95)"'), "y\n1", "report.r", "from 0 to 1"),
    "other observations": (
        level(more='[model.a]\n[model.b]\nupdate = [{ value = "log(y)", dist = "Normal(mean=x, sd=1)" }]'),
        "y\n3\n4",
        "different observations",
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_bad_model_is_refused_without_its_data(scenario, case):
    text, *words = MODELS[case]
    with pytest.raises(sb.ScenarioError) as caught:
        scenario(text)
    assert all(word in str(caught.value) for word in ["model.toml", *words]), caught.value


@pytest.mark.parametrize("case", DATA)
def test_bad_data_is_refused(play, case):
    text, data, *words = DATA[case]
    with pytest.raises(sb.SeqbayesError) as caught:
        play(text, data + "\n")
    assert all(word in str(caught.value) for word in words), caught.value


def test_data_in_place_of_a_scenario_is_refused(tmp_path):
    (path := tmp_path / "tests.CSV").write_text("y\n1\n")
    with pytest.raises(sb.ScenarioError, match="is data, but a scenario is needed"):
        sb.Scenario.load(path)


@pytest.mark.parametrize(("sites", "words"), [("k,m\na,1\n", '"b" is not in'), ("k,m\na,1\nb,1\nb,2\n", "twice")])
def test_a_join_needs_one_row_for_each_key(play, sites, words):
    with pytest.raises(sb.DataError, match=words):
        play(level(data='key = "k"\njoin = "sites.csv"').replace("mean=0", "mean=m"), "k,y\na,1\nb,1\n", sites=sites)


ATOMS = st.sampled_from(
    ["x", "y", "n", "w", "dt", "1", "0", "-2.5", "'a'", "{'a': 1}", "[1]", "present(n)", "col('w')"]
)
FORMS = [
    *(
        "{} + {}",
        "{} / {}",
        "({} < {})",
        "({} == {})",
        "({} and {})",
        "{}[{}]",
        "(1 if {} else {})",
        "({} if n else {})",
    ),
    *("below({}) + {}", "between({}, {})", "log({}) * {}", "mean({}, ahead={})", "quantile({}, {})", "prob({} > {})"),
    *("Normal(mean={}, sd={})", "Categorical({}, given={})", "RandomWalk({} * {})", "Jump({}, {})", "Markov({}[{}])"),
    *("Linear({}, {})", "Truncated({}, low={})", "mode({}) == {}", "corr({}, {})", "Forget({}, {})"),
]
EXPRESSIONS = st.recursive(ATOMS, lambda part: st.builds(str.format, st.sampled_from(FORMS), part, part), max_leaves=4)
SLOTS = [
    lambda text: level(text),
    lambda text: model("Categorical({0: 0.5, 1: 0.5})", text),
    lambda text: model(text, "Normal(mean=x, sd=1)", data='key = "w"'),
    lambda text: level(data=f'where = "{text}"'),
    lambda text: level(more=f'count = "{text}"'),
    lambda text: level(more=f'[[predict]]\nx = "{text}"'),
    lambda text: drifting(more=f'[report]\nr = "{text}"'),
    lambda text: level(more=f'[[alert]]\nname = "r"\nwhen = "{text}"\nclear = "{text}"'),
]


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
@pytest.mark.parametrize("slot", SLOTS)
@given(text=EXPRESSIONS)
def test_any_expression_anywhere_runs_or_is_refused(play, slot, text):
    try:
        table = play(slot(text), "y,n,w\n1,2,a\n0,,b\n")
    except sb.SeqbayesError:
        return
    assert not any(table[name].is_nan().any() for name in table.columns if table[name].dtype.is_float())
