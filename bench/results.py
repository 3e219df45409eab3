"""The results file: one JSON object a line, only ever appended to.

The first line is the header: what was measured (its `identity`), and the rows that are planned.
Each run adds a line with its environment under `run`, then a line for each `job` as that ends.
"""

import json
import os

FORMAT = 1


class Results:
    def __init__(self, path):
        self.path, self.runs, self.outcomes = path, [], {}
        content = path.read_bytes()
        self._length = content.rfind(b"\n") + 1  # a kill may have cut the last line short
        try:
            self.header, *records = map(json.loads, content[: self._length].splitlines())
            version, self.identity = self.header["format"], self.header["identity"]
            for record in records if version == FORMAT else []:
                self._take(record)
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise ValueError(f"{path} is not a results file of the report: {error!r}") from None
        if version != FORMAT:
            raise ValueError(f"{path} has format {version}, and this code reads format {FORMAT}")

    @classmethod
    def create(cls, path, header):
        path.write_text(_line({"format": FORMAT, **header}), encoding="utf-8")
        return cls(path)

    def append(self, record):
        with self.path.open("ab") as file:
            file.truncate(self._length)
            self._length += file.write(_line(record).encode())
            file.flush()
            os.fsync(file.fileno())
        self._take(record)

    def _take(self, record):
        if "run" in record:
            self.runs.append(record["run"])
            return
        outcome = {key: value for key, value in record.items() if key != "job"}
        if "moved_bytes" in outcome:
            rate = outcome["moved_bytes"] / outcome.get("kernel_s", outcome["wall_s"])
            outcome["copy_share"] = rate / self.runs[-1]["copy_bytes_per_s"]
        self.outcomes[record["job"]] = outcome

    @property
    def versions(self):
        return {name: number for run in self.runs for name, number in run["versions"].items()}

    def differences(self, identity, versions):
        """Why a run with this identity must not add to the file. A peer may come or go."""
        recorded = self.versions | self.identity
        current = {name: versions[name] for name in versions if name in recorded} | identity
        return [
            f"{name} {recorded.get(name)} there and {value} here"
            for name, value in current.items()
            if recorded.get(name) != value
        ]


def _line(record):
    return json.dumps(record) + "\n"
