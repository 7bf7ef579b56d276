"""A mock of GitHub Actions: enough of it to run our workflows' shell steps here, in order."""

import fnmatch
import itertools
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from multirank import suite

ROOT = suite.root()
GH = """#!/bin/sh
echo "$*" >> "$MOCK/gh.log"
case "$1 $2" in
"issue list") cat "$MOCK/issue" 2>/dev/null || true ;;
"issue create") echo 1 > "$MOCK/issue" ;;
esac
while [ $# -gt 1 ]; do [ "$1" != --body-file ] || cp "$2" "$MOCK/issue.md"; shift; done
"""
_TOKEN = re.compile(r"'[^']*'|[A-Za-z_][\w.-]*\(?|&&|\|\||!(?!=)")


def evaluate(expression, context):
    """GitHub's operators give back an operand, as Python's do. What is not set is empty."""

    def look_up(path):
        value = context
        for part in path.split("."):
            value = value.get(part, "") if isinstance(value, dict) else ""
        return value

    def translate(found):
        token = found[0]
        if token[0] == "'" or token[-1] == "(":
            return token
        return {"&&": " and ", "||": " or ", "!": " not "}.get(token) or f"look_up({token!r})"

    functions = {"always": lambda: True, "cancelled": lambda: False, "fromJSON": json.loads}
    return eval(_TOKEN.sub(translate, expression).strip(), functions | {"look_up": look_up})


def fill(value, context):
    def text(found):
        return found if isinstance(found, str) else json.dumps(found)

    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: text(evaluate(m[1], context)), text(value))


def is_wanted(node, context, all_is_well):
    condition = str(node.get("if", "'yes'")).strip().removeprefix("${{").removesuffix("}}")
    heeds_failure = not re.search(r"always\(|cancelled\(", condition)
    return (all_is_well or not heeds_failure) and evaluate(condition, context)


@dataclass
class GitHub:
    folder: Path
    """Holds the cache, the artifacts and the tracking issue from run to run."""
    repository: Path
    variables: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)
    """Inputs of our actions that stand in for what this machine lacks."""
    relayed: list = field(default_factory=list)
    """What PyTorch's relay would have been sent."""
    runs: int = 0
    log: str = ""

    def run(self, workflow, **inputs):
        """Returns each job's result."""
        self.runs, self.log, needs = self.runs + 1, "", {}
        shutil.rmtree(self.folder / "artifacts", ignore_errors=True)
        (self.folder / "bin").mkdir(parents=True, exist_ok=True)
        (self.folder / "bin" / "gh").write_text(GH)
        (self.folder / "bin" / "gh").chmod(0o755)
        (self.folder / "summary.md").write_text("")
        github = {"run_id": self.runs, "run_attempt": 1, "repository": "you/project"}
        for name, job in yaml.safe_load(workflow)["jobs"].items():
            context = {"github": github, "vars": self.variables, "inputs": inputs, "needs": needs}
            needs[name] = self._job(job, context)
        return {name: job["result"] for name, job in needs.items()}

    def _job(self, job, context):
        if not is_wanted(
            job, context, all(n["result"] == "success" for n in context["needs"].values())
        ):
            return {"result": "skipped"}
        axes = job.get("strategy", {}).get("matrix", {})
        axes = {k: json.loads(fill(v, context)) for k, v in axes.items()}
        cells = [dict(zip(axes, cell, strict=True)) for cell in itertools.product(*axes.values())]
        results = []
        for matrix in cells:
            for place in ("workspace", "temp"):
                shutil.rmtree(self.folder / place, ignore_errors=True)
                (self.folder / place).mkdir()
            context |= {"matrix": matrix, "strategy": {"job-total": len(cells)}, "steps": {}}
            context["runner"] = {"temp": str(self.folder / "temp")}
            results.append(self._steps(job["steps"], context, {}))
        outputs = {name: fill(value, context) for name, value in job.get("outputs", {}).items()}
        return {"result": "success" if all(results) else "failure", "outputs": outputs}

    def _steps(self, steps, context, variables):
        all_is_well = True
        for step in steps:
            outcome, outputs = "skipped", {}
            if is_wanted(step, context, all_is_well):
                self.log += f"--- {step.get('name') or step.get('uses')}\n"
                if "run" in step:
                    worked = self._shell(step, context, variables, outputs)
                else:
                    given = {k: fill(v, context) for k, v in step.get("with", {}).items()}
                    worked = self._action(step["uses"], given, context, outputs)
                outcome, all_is_well = "success" if worked else "failure", all_is_well and worked
            context["steps"][step.get("id")] = {"outcome": outcome, "outputs": outputs}
        return all_is_well

    def _shell(self, step, context, variables, outputs):
        assert "${{" not in step["run"], "a value must reach a script as a variable"
        (written := self.folder / "output").write_text("")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
        environment = {
            "MOCK": self.folder,
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "RUNNER_TEMP": self.folder / "temp",
            "GITHUB_WORKSPACE": self.folder / "workspace",
            "GITHUB_OUTPUT": written,
            "GITHUB_STEP_SUMMARY": self.folder / "summary.md",
            "GITHUB_SERVER_URL": "https://github.invalid",
            "GITHUB_REPOSITORY": "you/project",
            "GITHUB_RUN_ID": self.runs,
            "GITHUB_RUN_NUMBER": self.runs,
            **variables,
            **{name: fill(value, context) for name, value in step.get("env", {}).items()},
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.folder / "workspace",
            env=inherited | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log += done.stdout
        outputs.update(line.split("=", 1) for line in written.read_text().splitlines())
        return done.returncode == 0

    def _action(self, uses, given, context, outputs):
        name, workspace = uses.partition("@")[0], self.folder / "workspace"
        if name.endswith("/cross-repo-ci-relay-callback"):
            self.relayed.append(given)
            return True
        if "/.github/actions/" in name:
            home = (workspace if name[0] == "." else ROOT) / name[name.index(".github") :]
            action = yaml.safe_load((home / "action.yml").read_text())
            assert given.keys() <= action["inputs"].keys()
            defaults = {key: spec.get("default", "") for key, spec in action["inputs"].items()}
            inner = context | {"inputs": defaults | given | self.overrides, "steps": {}}
            worked = self._steps(action["runs"]["steps"], inner, {"GITHUB_ACTION_PATH": home})
            outputs.update(
                {k: fill(v["value"], inner) for k, v in action.get("outputs", {}).items()}
            )
            return worked
        path, cache = workspace / given.get("path", ""), self.folder / "cache"
        match name.removeprefix("actions/"):
            case "checkout":
                unwanted = shutil.ignore_patterns(".git", ".venv", "__pycache__", ".*_cache")
                shutil.copytree(self.repository, workspace, dirs_exist_ok=True, ignore=unwanted)
                (workspace / ".git").mkdir(exist_ok=True)  # actionlint looks for it
            case "cache/save" if path.exists():
                shutil.copytree(path, cache / given["key"], symlinks=True, dirs_exist_ok=True)
            case "cache/restore":
                pattern = given["restore-keys"] + "*" if "restore-keys" in given else given["key"]
                for entry in sorted(cache.glob(pattern))[-1:]:
                    shutil.copytree(entry, path, symlinks=True, dirs_exist_ok=True)
                    outputs["cache-hit"] = json.dumps(entry.name == given["key"])
            case "upload-artifact" if path.exists():
                (artifact := self.folder / "artifacts" / given["name"]).mkdir(parents=True)
                if path.is_dir():
                    shutil.copytree(path, artifact, dirs_exist_ok=True)
                else:
                    shutil.copy(path, artifact)
            case "download-artifact":
                assert given["merge-multiple"] == "true", "or the layout depends on their number"
                for artifact in (self.folder / "artifacts").glob("*"):
                    if fnmatch.fnmatch(artifact.name, given["pattern"]):
                        shutil.copytree(artifact, path, dirs_exist_ok=True)
            case other:
                assert other in ("setup-python", "cache/save", "upload-artifact"), other
        return True
