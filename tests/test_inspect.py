import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import phenocourse as pc


@pytest.fixture
def labs(tmp_path):
    lines = [
        f"00{i};{10 + t}.01.2024;{name};{t},5;{'yes' if i else 'no'}"
        for i in range(4)
        for t in range(5)
        for name in ("K", "[b]Na")
    ]
    text = "\n".join(
        ["Ward 3", "Patient ID;Taken;Test;Result;Died", *lines, "", "003;20.01.2024;K;pending;yes"]
    )
    (path := tmp_path / "my labs.csv").write_text(text)
    return path


def test_a_plain_table_gets_a_command_that_accounts_for_every_line(run, labs):
    printed = run(f"inspect '{labs}'").out
    (command,) = (
        line.split("phenocourse ")[1] for line in printed.splitlines() if " --id " in line
    )
    assert command.endswith(
        "--id 'Patient ID' --time Taken --feature Test --value Result --outcome Died"
    )
    found = json.loads(run(f"{command} --prediction-time 3d --json").out)
    assert [found[size] for size in ("records", "people", "rows", "features")] == [4, 4, 16, 2]
    assert (
        found["outcomes"][0] | {"name": "Died", "events": 3, "rate": 0.75} == found["outcomes"][0]
    )
    assert found["notes"] == {
        "lines above a header, skipped": 1,
        "empty rows, skipped": 1,
        "lines after the prediction time, left out": 9,
    }
    assert found["lines"] == {"table": 32 + 1 + 9}
    whole = run(command).out
    assert all(
        words in whole for words in ("[b]Na", "75.0% (3 events)", "flatter the model", "'pending'")
    )


def test_suspicious_values():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=400)
    table = pl.DataFrame(
        {
            "id": range(400),
            "sound": np.exp(normal),
            "centred": normal,
            "pH": np.r_[735, 7.4 + normal[1:] / 10],
            "height": np.r_[[-1] * 40, 170 + 9 * normal[40:]],
            "glucose": np.exp(normal / 4) * np.tile([5.5, 100], 200),
            "half": np.r_[normal[:200], [np.nan] * 200],
        }
    )
    found = pc.inspect(table, id="id")
    assert [doubt.split(":")[0] for doubt in found.suspicious] == ["pH", "height", "glucose"]
    assert found.table()["missing"].to_list() == pytest.approx([0, 0, 0, 0.1, 0, 0.5])


def test_inspect_loads_no_model_library(labs):
    code = (
        "import sys, phenocourse as pc; pc.inspect(sys.argv[1], id='patient id', time='taken'); "
        "print({'jax', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, labs], capture_output=True, text=True).stdout
        == "set()\n"
    )


def test_export_and_results_in_a_workbook(run, labs):
    pytest.importorskip("h5py")
    labs.write_text(labs.read_text().replace("001;", "=1+1;"))
    run(f"export '{labs}' --id patient_id --time taken --feature test --value result --out c.h5ed")
    run("fit parafac2 c.h5ed --rank 1 --out m.pcm")
    run("predict m.pcm c.h5ed --result strengths --out s.xlsx")
    assert pl.read_excel("s.xlsx")["id"].to_list() == ["000", "=1+1", "002", "003"]
    assert "\n'=1+1," in run("predict m.pcm c.h5ed").out
    assert "ends in .h5ed" in run("export c.h5ed --out c.csv", 2).err
