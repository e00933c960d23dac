import math
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import HE, MARKUP, names, record, transformer, vanishing
from rich.cells import cell_len

from initwatch import Advice, LayerStats, Repair, Report
from initwatch.records import STATISTICS
from initwatch.wording import printable


def faulty(layers, named):
    return Report(record(0, layers, 1e-8).layers, [vanishing(named)], step=0)


def prose(text):
    return [line for line in text.split("\n") if line not in HE.split("\n")]


def test_a_finding_reads_as_diagnosis_evidence_and_code_to_paste():
    assert str(vanishing(names(600))) == (
        "[error] Vanishing gradients: the first layer gets 3e-08 of the last layer's\n"
        "  gradient. Each Linear + ReLU passes on 0.41 of the signal.\n"
        "  Rule: vanishing, cause: init, step 0\n"
        "  Layers: blocks.0.fc, blocks.0.act, blocks.1.fc ... blocks.299.act (600 in all)\n"
        "  Evidence: grad_norm_ratio=3e-08, gain=0.41\n"
        "  Leads to (step 0): Dead units: half of the last ReLU never fires.\n"
        "  Fix: Use He initialisation.\n"
        f"\n{HE}\n\n"
        "  Or: Use larger weights.\n"
        "  More: initwatch explain vanishing"
    )


def test_printing_a_finding_loads_no_large_library():
    script = (
        "import sys, initwatch; str(initwatch.Finding('a', 'info', 'init', 'b'));"
        "assert not {'rich', 'plotly', 'numpy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("count", [10, 1000])
def test_a_report_is_short_and_keeps_the_named_layers(count):
    layers = names(count)
    text = str(faulty(layers, [layers[count // 2]]))
    assert f"\n! {layers[count // 2]} " in text
    assert f"\n  {layers[0]} " in text and f"\n  {layers[-1]} " in text
    assert len(text.split("\n")) < 50


@given(
    st.dictionaries(
        st.text(max_size=120), st.builds(LayerStats, *[st.none() | st.floats()] * 7, kind=st.text()), min_size=1
    )
)
def test_any_names_and_statistics_give_80_printable_columns(layers):
    report = Report(layers, step=0)
    for shown in (report, Repair("Done.", report, replace(report))):
        for line in str(shown).split("\n"):
            assert line.isprintable()
            assert cell_len(line) <= 80 or line[2:] in map(printable, layers)


def test_names_are_inert_and_whole():
    layers = [MARKUP, "\x1b[2Jclear\nme", ""]
    text = str(faulty(layers, layers))
    assert f"! {MARKUP}\n" in text and r"! \x1b[2Jclear\nme" in text and "! (model)" in text
    assert all(line.isprintable() and len(line) <= 80 for line in prose(text))
    assert printable("é\u202e\ud800") == r"é\u202e\ud800"


def test_code_keeps_its_lines_but_not_its_control_characters():
    finding = vanishing([], advice=(Advice("he", "Do this.", "if a:\n\tb('\x1b')\n"),))
    assert "\nif a:\n    b('\\x1b')\n" in str(finding)


def test_a_finding_shows_its_source_line_and_where_each_consequence_struck():
    symptoms = [vanishing(names(3), rule=f"rule-{step}", step=step, message="Dead. More.") for step in range(5)]
    path = "/a directory" * 9 + "/train.py:12"
    text = str(vanishing([], source=path, source_line="loss = f(x)  # \x1b", consequences=tuple(symptoms)))
    assert f"\n  At: {path}\n      loss = f(x)  # \\x1b\n" in text
    assert "Leads to (step 3, layer blocks.0.fc and 2 more): Dead.\n" in text
    assert "Also leads to: rule-4 (step 4, layer blocks.0.fc and 2 more)" in text


def test_a_shared_prefix_is_said_once_and_no_name_is_broken():
    long = "very_" * 20 + "long"
    layers = [f"module.backbone.{name}" for name in ("stages.0.conv", "stages.1.conv", long)]
    text = str(faulty(layers, layers))
    assert text.count("module.backbone") == 2  # in the finding, and under the table
    assert "\n! stages.1.conv " in text and f"\n! {long}\n" in text and text.count(long) == 2
    assert "\n  stages.0.conv " in str(faulty(layers[:2], []))


def test_repeated_blocks_get_a_row_for_each_role():
    step = transformer(0, blocks=32)
    step.layers["model.layers.7.mlp.up_proj"] = LayerStats(activation_std=math.nan, grad_norm_ratio=1e-9)
    text = str(Report.of(step, None, [vanishing(["model.layers.7.mlp.up_proj"], advice=())]))
    rows = {line[2:].split()[0]: line for line in text.split("\n") if line[2:].strip()}
    assert len(text.split("\n")) < 40 and max(map(len, text.split("\n"))) <= 80
    assert rows["up_proj"].startswith("!") and rows["up_proj"].split()[4::3] == ["nan", "1e-09"]
    stream = [f"{step.blocks[f'model.layers.{block}'].activation_std:.2g}" for block in (0, 31)]
    assert rows["residual"].split()[2:4] == stream
    assert {"q_proj", "lm_head", "model.layers.7.mlp.up_proj"} <= rows.keys()


def test_raise_on_alarm_passes_only_what_is_ok():
    sound = Report(record(0, names(4)).layers, [vanishing([], cleared_step=3)])
    sound.raise_on_alarm()
    for report, words in [
        (faulty(names(4), []), str(vanishing([]))),
        (Report(), "No data"),
        (replace(sound, is_complete=False, notes=("Stopped.",)), "Stopped."),
    ]:
        with pytest.raises(AssertionError) as failure:
            report.raise_on_alarm()
        assert words in str(failure.value)


def test_no_data_is_not_healthy():
    assert "No data" in str(Report()) and "No alarm" not in str(Report())
    assert "No data" in Report()._repr_html_() and "No alarm" not in Report()._repr_html_()


def test_missing_zero_and_non_finite_statistics_differ():
    values = {"missing": None, "zero": 0.0, "nan": math.nan, "inf": math.inf, "tiny": 1e-60}
    text = str(Report({name: LayerStats(**dict.fromkeys(STATISTICS[:2], value)) for name, value in values.items()}))
    assert [line.split()[1] for line in text.split("\n")[-5:]] == ["-", "0", "nan", "inf", "1e-60"]


def test_caveats_and_cleared_alarms_are_stated():
    report = replace(faulty(names(4), []), replayed=True, detail_step=7, notes=("Two layers are scripted.",))
    report = replace(report, findings=[vanishing([], cleared_step=9)])
    for expected in ("replayed", "from step 7", "are scripted", "1 earlier alarm cleared", "cleared at step 9"):
        assert expected in str(report)


def test_a_repair_shows_before_and_after_side_by_side():
    before = Report({"fc": LayerStats(activation_std=0.01, grad_norm_ratio=1e-8)}, [vanishing(["fc"])])
    after = Report({"fc": LayerStats(activation_std=1.5, grad_norm_ratio=0.5)})
    text = str(Repair("Applied He.", before, after, changed=("fc.weight",), code=HE))
    assert ["!", "fc", "0.01", "1.5", "1e-08", "0.5"] in [line.split() for line in text.split("\n")]
    assert "Changed 1 tensor: fc.weight" in text and text.endswith(HE)
    assert str(Repair("Nothing to do.", after, after)).endswith(str(after))
