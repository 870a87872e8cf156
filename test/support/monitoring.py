"""The queries of the dashboard and the alert rules that we ship."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

DEPLOY = Path(__file__).parents[2] / "deploy"


def dashboard_queries():
    """With Grafana's variables filled in."""
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel["targets"])
    return [query.replace("$__rate_interval", "5m").replace("$instance", ".*") for query in queries]


def alert_rules():
    return [rule for group in yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]


def selectors():
    """Each metric that a query names, as {"name": name, label: value} with the labels that it must equal."""
    text = " ".join([*dashboard_queries(), *(rule["expr"] for rule in alert_rules())])
    found = re.findall(r"(sglang[_:]\w+)(?:\{([^}]*)\})?", text)
    return [{"name": name, **dict(re.findall(r'(\w+)="([^"]*)"', labels))} for name, labels in found]


def exported_series(text):
    families = text_string_to_metric_families(text)
    return [{"name": sample.name, **sample.labels} for family in families for sample in family.samples]
