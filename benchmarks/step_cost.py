"""CPU per step of a long turn, as a ratio to a bare loop with two durable commits a step.

    python benchmarks/step_cost.py HARNESS [--steps 200] [--runs 7]

HARNESS is the folder of the agent-loop benchmark, which holds `model_server.py` and `peers/`.
The two sides take turns against the same server, each run in a new process with a new database.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path


def measure(driver: Path, harness: Path, port: int, steps: int, variant: str) -> float:
    """Milliseconds of CPU per step, with imports and set-up left out."""
    url = f"http://127.0.0.1:{port}/run/{uuid.uuid4().hex}"
    environment = os.environ | {"PYTHONPATH": str(harness / "peers")}
    with tempfile.TemporaryDirectory(
        dir="."
    ) as folder:  # /tmp may be in memory, where syncs are free
        arguments = [url, str(steps), f"{folder}/db", "--warm", f"--variant={variant}"]
        output = subprocess.check_output([sys.executable, driver, *arguments], env=environment)
    row = json.loads(output.splitlines()[-1])
    if row["tool_runs"] != steps:
        raise SystemExit(f"{driver.name} ran {row['tool_runs']} tools in {steps} steps")
    return 1000 * float(row["cpu_s"]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("harness", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    drivers = {
        "floor": (args.harness / "peers" / "floor.py", "stream,offloop"),
        "perdure": (Path(__file__).with_name("driver.py"), ""),
    }
    costs: dict[str, list[float]] = {name: [] for name in drivers}
    command = [sys.executable, args.harness / "model_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline() if server.stdout else 0)
            for _ in range(args.runs):
                for name, (driver, variant) in drivers.items():
                    costs[name].append(measure(driver, args.harness, port, args.steps, variant))
        finally:
            server.terminate()
    medians = {name: statistics.median(values) for name, values in costs.items()}
    for name, values in costs.items():
        print(f"{name:8} {medians[name]:.2f} ms a step ({min(values):.2f} to {max(values):.2f})")
    print(f"ratio    {medians['perdure'] / medians['floor']:.2f}")


if __name__ == "__main__":
    main()
