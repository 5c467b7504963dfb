"""Turns the Prometheus Operator's JSON schemas back into CRDs, so that an API server checks each field."""

import json
from typing import Any

from harness import tool

KEPT = ("type", "enum", "pattern", "required", "minLength", "minimum", "maximum")


def structural(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Kubernetes allows no references, and no unions but that of an integer and a string."""
    if "$ref" in schema:
        return structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        choices = [each for each in schema["anyOf"] if each.get("type") != "null"]
        return structural(choices[0], definitions) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
    result = {key: schema[key] for key in KEPT if key in schema}
    result |= {key: structural(schema[key], definitions) for key in ("items", "additionalProperties") if key in schema}
    if "properties" in schema:
        result["properties"] = {name: structural(each, definitions) for name, each in schema["properties"].items()}
    return result


def crd(kind: str) -> dict[str, Any]:
    schema = json.loads(tool("monitoring-schemas", f"{kind}.json").read_text())
    root = {"type": "object", "properties": {"spec": structural(schema["properties"]["spec"], schema["$defs"])}}
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": root}}],
        },
    }
