"""`manta score --ray-address`."""

import subprocess

import ray

from tests.support.processes import MANTA
from tests.support.repository import io


def test_a_csv_keeps_its_rows_and_dialect_on_a_cluster(repo, tmp_path):
    answer = "reply(Y=get(r) * 2) if 13.25 not in get(r) else 1 / 0"
    folder = repo.each("m", "max_batch_size: 256" + io("FP64"), answer)
    lines = [f"00{number};{number},25" for number in range(3000)]
    (tmp_path / "in.csv").write_text("\n".join(["Title", "id;x", "short", *lines]))
    files = [tmp_path / "in.csv", tmp_path / "out.csv"]
    address = ray.get_runtime_context().gcs_address
    subprocess.run([*MANTA, "score", folder, *files, "--ray-address", address], check=True)
    got = files[1].read_text().splitlines()
    assert got.pop(3 + 13).startswith("0013;13,25;;ZeroDivisionError")
    assert got == [
        *("Title", "id;x;Y;error", "short;;;line 3 has 1 cells, not 2: short"),
        *(f"{line};{2 * number},5;" for number, line in enumerate(lines) if number != 13),
    ]
