"""The HTML report of a result."""

import json
from types import SimpleNamespace

from matplotlib.figure import Figure

from insonify.plotting.report import Table, write_report


def test_report_escapes_text_and_lists_its_files(tmp_path):
    result = SimpleNamespace(
        report=tmp_path / "report.html",
        title="<b>model",
        verdict="first <b>\nsecond",
        tables=lambda: [Table("<b>table", ["<b>header"], [["a & <b>"]])],
        to_json=lambda: {"passed": True},
    )
    paths = write_report(result, {"trials": Figure((1, 1))}, "result.json")
    assert [path.name for path in paths] == ["report.html", "result.json", "trials.png"]
    assert all(path.exists() for path in paths)
    assert json.loads(paths[1].read_text()) == {"passed": True}
    page = result.report.read_text()
    assert "<b>" not in page
    for markup in (
        "<h1>&lt;b&gt;model</h1>",
        "<p>second</p>",
        '<h2>Trials</h2><img src="trials.png" alt="trials">',
        "<tr><td>a &amp; &lt;b&gt;</td></tr>",
    ):
        assert markup in page
