#!/usr/bin/env python3
"""Writes the chart's schema and README from values.yaml, and its dashboard from dashboard.yaml. Needs PyYAML."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).parent
CHART = HERE / "headrace"

Json = dict[str, Any]

SIZE = r"[0-9]+(\.[0-9]+)? ?[MGTmgt][Ii]?[Bb]?"
NAMED_SCHEMAS = {"size": {"pattern": f"^{SIZE}$"}, "optionalSize": {"pattern": f"^({SIZE})?$"}}
JSON_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object", type(None): "null"}

README = """\
# The Headrace chart

See `docs/kubernetes.md` for how to install it, and `helm/examples` for whole configurations. An unknown key, or two
values that clash, stop the render. Sizes are written as in Kubernetes: `Gi` is a power of two and `G` a power of ten.

`helm/generate.py` writes this file from `values.yaml`.

| value | default | meaning |
| --- | --- | --- |
"""


def describe(lines: list[str], mapping: Any, defaults: Json, prefix: str, rows: list[str]) -> Json:
    """The closed schema of one group of values. Adds a row of the table for each value."""
    properties = {}
    for key, node in mapping.value:
        name, default = prefix + key.value, defaults[key.value]
        above = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = [line.removeprefix("# ") for line in takewhile(lambda line: line.startswith("#"), above)][::-1]
        if not comment:
            if not (isinstance(default, dict) and default):
                raise SystemExit(f"values.yaml: {name} needs a comment above it")
            properties[key.value] = describe(lines, node, default, f"{name}.", rows)
            continue
        narrowing = comment.pop().removeprefix("@schema ") if comment[-1].startswith("@schema ") else "{}"
        schema = {"description": " ".join(comment), "type": JSON_TYPES[type(default)]}
        properties[key.value] = schema | (NAMED_SCHEMAS.get(narrowing) or yaml.safe_load(narrowing))
        rows.append(f"| `{name}` | `{json.dumps(default)}` | {schema['description']} |\n")
    # Helm removes a key that is set to null, which would turn a safe default off.
    required = [key for key, default in defaults.items() if default not in (None, "", [], {}) and key != "resources"]
    return {"type": "object", "additionalProperties": False, "required": required, "properties": properties}


def grafana_panel(panel: Json, source: Json) -> Json:
    query = panel["query"].replace("$nodes", 'job="$job", instance=~"$instance"').replace("$rate", "$__rate_interval")
    grouping = re.search(r"by \((.*?)(, le)?\)", query)
    legend = " ".join(f"{{{{{label}}}}}" for label in grouping[1].split(", ")) if grouping else panel["title"]
    colours = [{"color": "green", "value": None}] + [{"color": "red", "value": 1}] * panel.get("bad", False)
    defaults = {"unit": panel.get("unit", "short"), "min": 0, "thresholds": {"mode": "absolute", "steps": colours}}
    return {
        "type": "stat" if panel.get("stat") else "timeseries",
        "title": panel["title"],
        "datasource": source,
        "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def grafana_panels(rows: Json, source: Json) -> Iterator[Json]:
    top = 0
    for title, panels in rows.items():
        yield {"type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": 24, "h": 1}}
        top += 1
        width, height = (4, 4) if panels[0].get("stat") else (8, 8)
        for index, panel in enumerate(panels):
            line, left = divmod(index * width, 24)
            place = {"x": left, "y": top + line * height, "w": width, "h": height}
            yield grafana_panel(panel, source) | {"gridPos": place}
        top += (line + 1) * height


def dashboard() -> Json:
    source = {"type": "prometheus", "uid": "${source}"}
    choice = {"type": "query", "datasource": source, "refresh": 2, "sort": 1}
    nodes = {"name": "instance", "label": "Nodes", "query": 'label_values(headrace_ready{job="$job"}, instance)'}
    variables = [
        {"name": "source", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
        {"name": "job", "label": "Cluster", "query": "label_values(headrace_ready, job)"} | choice,
        nodes | choice | {"multi": True, "includeAll": True, "allValue": ".*", "current": {"value": "$__all"}},
    ]
    panels = grafana_panels(yaml.safe_load((HERE / "dashboard.yaml").read_text()), source)
    return {
        "uid": "headrace",
        "title": "Headrace",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": variables},
        "panels": [{"id": number} | panel for number, panel in enumerate(panels, 1)],
    }


def generated() -> dict[Path, str]:
    values = (CHART / "values.yaml").read_text()
    rows: list[str] = []
    schema = describe(values.splitlines(), yaml.compose(values), yaml.safe_load(values), "", rows)
    schema["properties"]["global"] = {"description": "Helm passes this to every subchart.", "type": "object"}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#"} | schema
    return {
        CHART / "values.schema.json": json.dumps(schema, indent=2) + "\n",
        CHART / "README.md": README + "".join(rows),
        CHART / "files/dashboard.json": json.dumps(dashboard(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
