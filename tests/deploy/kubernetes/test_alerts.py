"""Each alert fires for its own fault and for no other, when promtool evaluates the rules."""

import json

import pytest

from support.system.monitoring import ALERTS, ALERTS_PAGE, DASHBOARD, RULES, promtool

STEADY, GROWING, NEVER = "1x30", "0+60x30", "0x30"


def histogram(name, edge, is_slow, labels=""):
    """Returns a histogram's series. Its observations are at most `edge`, or ten times that if `is_slow`."""
    counts = {edge: NEVER if is_slow else GROWING, 10 * edge: GROWING, "+Inf": GROWING}
    return {f'twostroke_{name}_seconds_bucket{{{labels}le="{le}"}}': each for le, each in counts.items()}


def histograms(slow=None):
    series = histogram("time_to_first_token", 10, slow == "ttft") | histogram(
        "inter_token_latency", 0.2, slow == "itl"
    )
    for stage, edge in ("queue", 5), ("admission", 5), ("transfer", 1):
        series |= histogram("stage", edge, slow == stage, f'stage="{stage}",')
    return series


HEALTHY = histograms() | {
    'up{job="ours"}': STEADY,
    'up{job="another"}': NEVER,
    'twostroke_requests_in_flight{job="ours"}': STEADY,
    "twostroke_engine_up": STEADY,
    "twostroke_degraded": "1 1 0x28",
    'twostroke_requests_total{status="200"}': GROWING,
    'twostroke_requests_total{status="400"}': GROWING,
    'twostroke_requests_total{status="429"}': NEVER,
    'twostroke_requests_total{status="503"}': "0 30x29",
    "twostroke_worker_healthy": "0x9 1x20",
    "twostroke_kv_transfers_failed_total": "0 30x29",
    "twostroke_kv_pages_quarantined": "0 30 0x28",
    "twostroke_num_retractions_total": "0+1x30",
}
FAULTS = {
    "ServerDown": {'up{job="ours"}': "1 0x29", 'twostroke_requests_in_flight{job="ours"}': "1 stale"},
    "EngineDown": {"twostroke_engine_up": NEVER},
    "Degraded": {"twostroke_degraded": STEADY},
    "RequestsFailing": {'twostroke_requests_total{status="503"}': "0+2x30"},
    "RequestsRefused": {'twostroke_requests_total{status="429"}': "0+2x30"},
    "WorkerUnusable": {"twostroke_worker_healthy": NEVER},
    "HandoffsFailing": {"twostroke_kv_transfers_failed_total": "0+1x30"},
    "PagesInQuarantine": {"twostroke_kv_pages_quarantined": STEADY},
    "PromptsWaiting": histograms("queue"),
    "DecodeFull": histograms("admission"),
    "Retracting": {"twostroke_num_retractions_total": GROWING},
    "SlowTransfers": histograms("transfer"),
    "SlowFirstToken": histograms("ttft"),
    "SlowTokens": histograms("itl"),
}


def case(series, alerts):
    fired = 'group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[30m]))'
    samples = [{"labels": f'{{alertname="Twostroke{name}"}}', "value": 1} for name in alerts]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": fired, "eval_time": "30m", "exp_samples": samples}],
    }


@pytest.mark.system
def test_each_alert_fires_for_its_fault_and_none_for_a_transient_one(tmp_path):
    assert promtool("check", "rules", "--lint-fatal", RULES) == ""
    assert {f"Twostroke{name}" for name in FAULTS} == ALERTS.keys()
    cases = [case(HEALTHY, []), *(case(HEALTHY | series, [name]) for name, series in FAULTS.items())]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    assert promtool("test", "rules", tmp_path / "cases.yml") == ""


def test_the_manual_says_what_to_do_for_each_alert():
    assert [name for name in ALERTS if f"| `{name}` |" not in ALERTS_PAGE] == []


def test_dashboard_panels_have_unique_ids_and_do_not_overlap():
    panels = DASHBOARD["panels"]
    cells = [
        (at["x"] + across, at["y"] + down)
        for at in (panel["gridPos"] for panel in panels)
        for across in range(at["w"])
        for down in range(at["h"])
    ]
    assert len(set(cells)) == len(cells) and len({panel["id"] for panel in panels}) == len(panels)
