import json
import re
import secrets
import signal
import ssl
import subprocess

import httpx
import pytest
import trustme
from ruamel.yaml import YAML

from tests.deploy.tools import (
    CHART,
    ROOT,
    find_program,
    find_system_program,
    get_pod_spec,
    render_chart,
    run_program,
)
from tocsin.models.base import CHANNELS
from tocsin_cli.routes import ROUTES
from tocsin_cli.server.settings_loader import read_settings
from tocsin_local.ports import HOST, is_http_ok
from tocsin_local.supervisor import Program, Tier

SENDERS = {f"sender-{channel.replace('_', '-')}" for channel in CHANNELS if channel != "in_app"}
DEPLOYMENT_COUNT = len({*ROUTES, *SENDERS, "proxy"} - {"sender"})
UNSCALED = {"ingestion", "admin", "proxy"}
ALL_FEATURES = {
    "ingress": {"enabled": True, "host": "notify.example.com", "tlsSecret": "tls", "className": "nginx"},
    "keda": {"enabled": True, "prometheusAddress": "http://prometheus:9090"},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "p"}},
    "database": {"sslMode": "verify-full", "caSecret": "ca"},
    "kafka": {
        "tls": {"enabled": True, "clientSecret": "me"},
        "sasl": {"mechanism": "PLAIN", "username": "me"},
    },
    "otlpEndpoint": "http://collector:4318",
    "outboundAllow": ["10.1.0.0/16"],
    "networkPolicy": {"apiFrom": [{"namespaceSelector": {}}], "extraEgress": [{"ports": [{"port": 9094}]}]},
    "defaults": {"nodeSelector": {"pool": "a"}, "env": {"TOCSIN_LOG_LEVEL": "debug"}},
}


def get_environment(deployment):
    [container] = get_pod_spec(deployment)["containers"]
    return {
        item["name"]: item.get("value") or item["valueFrom"]["secretKeyRef"]["key"]
        for item in container["env"]
    }


@pytest.mark.parametrize("values", [{}, ALL_FEATURES], ids=["defaults", "everything"])
def test_chart_passes_lint(values):
    assert (
        "0 chart(s) failed"
        in run_program("helm", "lint", "--strict", CHART, "-f-", input=json.dumps(values)).stdout
    )


def test_each_service_and_channel_has_configurable_deployment():
    sms = {"replicas": 5, "resources": {"limits": {"memory": "2Gi"}}}
    values = {"senders": {"sms": sms, "push": {"replicas": 0}}, "services": {"sender": {"replicas": 3}}}
    deployments = render_chart(values, "prod")["Deployment"]
    assert set(deployments) == {f"prod-tocsin-{name}" for name in {*ROUTES, *SENDERS, "proxy"} - {"sender"}}

    def get_replicas_and_memory(name):
        deployment = deployments[f"prod-tocsin-{name}"]
        return deployment["spec"]["replicas"], get_pod_spec(deployment)["containers"][0]["resources"][
            "limits"
        ]["memory"]

    sizes = [
        get_replicas_and_memory(name) for name in ("sender-sms", "sender-push", "sender-email", "policy")
    ]
    assert sizes == [(5, "2Gi"), (0, "1Gi"), (3, "1Gi"), (1, "1Gi")]


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"senders": {"emial": {}}}, "emial"),
        ({"services": {"policy": {"replica": 2}}}, "replica"),
        ({"kafka": {"bootstrapServers": ["a:9092,b:9092"]}}, "bootstrapServers"),
        ({"keda": {"enabled": True}}, "keda.prometheusAddress"),
        ({"ingress": {"enabled": True, "tlsSecret": "tls"}}, "ingress.host"),
    ],
)
def test_invalid_values_are_reported(values, expected_error):
    with pytest.raises(RuntimeError, match=expected_error):
        render_chart(values)


def test_each_service_receives_only_its_password():
    for name, deployment in render_chart({"sendersPaused": True})["Deployment"].items():
        if (service := name.split("-")[1]) != "proxy":
            env = get_environment(deployment)
            assert [value for value in env.values() if "password" in value] == [f"{service}-password"]
            assert ("TOCSIN_SENDERS_PAUSED" in env) == (service == "sender")


def test_keda_scaled_deployments_omit_replicas():
    objects = render_chart(ALL_FEATURES)
    scaled = {
        item["spec"]["scaleTargetRef"]["name"]: item["spec"] for item in objects["ScaledObject"].values()
    }
    assert set(scaled) == {
        name for name, item in objects["Deployment"].items() if "replicas" not in item["spec"]
    }
    queries = {
        item["name"]: item["metadata"]["query"] for item in scaled["tocsin-sender-web-push"]["triggers"]
    }
    assert 'channel="web_push"' in queries["due"] and "deliveries[.]web_push[.]" in queries["lag"]
    assert [item["name"] for item in scaled["tocsin-policy"]["triggers"]] == ["lag"]
    assert "tocsin_render_queue_size" in scaled["tocsin-renderer"]["triggers"][0]["metadata"]["query"]


def test_sender_and_check_get_the_aws_role_tenants():
    objects = render_chart({"awsRoleTenants": ["acme", "shop"]})
    for workload in (objects["Deployment"]["tocsin-sender-email"], objects["Job"]["tocsin-check"]):
        assert get_environment(workload)["TOCSIN_OUTBOUND__AWS_ROLE_TENANTS"] == "acme,shop"


def test_keda_triggers_and_services_use_topic_prefix():
    objects = render_chart(ALL_FEATURES | {"kafka": {"topicPrefix": "acme.staging"}})
    assert (
        get_environment(objects["Deployment"]["tocsin-policy"])["TOCSIN_KAFKA__TOPIC_PREFIX"]
        == "acme.staging"
    )
    [_, lag_trigger] = objects["ScaledObject"]["tocsin-sender-sms"]["spec"]["triggers"]
    pattern = re.search(r'topic=~"(.*?)"', lag_trigger["metadata"]["query"])[1]
    topics = [
        "acme.staging.deliveries.sms.bulk",
        "tocsin.deliveries.sms.bulk",
        "acme-staging.deliveries.sms.bulk",
    ]
    assert [topic for topic in topics if re.fullmatch(pattern, topic)] == topics[:1]


def test_longest_release_name_yields_valid_object_names():
    objects = render_chart(ALL_FEATURES, "x" * 53)
    assert len(objects["ScaledObject"]) == DEPLOYMENT_COUNT - len(UNSCALED)
    assert max(map(len, objects["ScaledObject"])) <= 54
    assert max(len(name) for names in objects.values() for name in names) <= 63
    targets = {item["spec"]["scaleTargetRef"]["name"] for item in objects["ScaledObject"].values()}
    assert targets < objects["Deployment"].keys()


def test_only_admin_gets_the_sign_in_settings(monkeypatch):
    objects = render_chart({"oidc": {"issuer": "https://login.example.com:8444/", "clientId": "tocsin"}})
    assert not any("OIDC" in name for name in get_environment(objects["Deployment"]["tocsin-policy"]))
    for name, value in get_environment(objects["Deployment"]["tocsin-admin"]).items():
        monkeypatch.setenv(name, value)
    oidc = read_settings().oidc
    assert (oidc.issuer, oidc.client_id) == ("https://login.example.com:8444/", "tocsin")
    assert oidc.client_secret.get_secret_value()
    assert {"port": 8444} in objects["NetworkPolicy"]["tocsin"]["spec"]["egress"][2]["ports"]


@pytest.mark.parametrize(
    ("sasl", "expected_settings", "expected_port"),
    [
        (
            {
                "mechanism": "OAUTHBEARER",
                "username": "client",
                "oauthTokenUrl": "https://login.example.com:8443/token",
                "oauthExtensions": {"logicalCluster": "lkc-1", "identityPoolId": "pool-2"},
            },
            {
                "oauth_extensions": ["identityPoolId=pool-2", "logicalCluster=lkc-1"],
                "sasl_username": "client",
            },
            8443,
        ),
        ({"mechanism": "AWS_MSK_IAM", "awsRegion": "eu-west-1"}, {"aws_region": "eu-west-1"}, 443),
    ],
    ids=["oauth", "msk"],
)
def test_token_login_yields_valid_settings_and_egress(sasl, expected_settings, expected_port, monkeypatch):
    values = {"kafka": {"tls": {"enabled": True}, "sasl": sasl}, "defaults": {"serviceAccountName": "notify"}}
    objects = render_chart(values)
    for name, value in get_environment(objects["Deployment"]["tocsin-policy"]).items():
        monkeypatch.setenv(name, value)
    settings = read_settings()
    assert not settings.list_connection_errors()
    assert settings.kafka.model_dump(include=set(expected_settings)) == expected_settings
    assert {"port": expected_port} in objects["NetworkPolicy"]["tocsin"]["spec"]["egress"][2]["ports"]
    for workload in (objects["Deployment"]["tocsin-policy"], objects["Job"]["tocsin-migrate"]):
        assert get_pod_spec(workload)["serviceAccountName"] == "notify"


def test_alert_rules_ignore_other_releases(tmp_path):
    rules = render_chart(ALL_FEATURES, "staging")["PrometheusRule"]["staging-tocsin"]["spec"]
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    cases = YAML(typ="safe").load(ROOT / "tests/telemetry/alert_cases.yaml")["tests"]
    [case] = [case for case in cases if case["name"] == "every alert condition at once"]

    def build_test(namespace, job, expected_count):
        series = []
        for item in case["input_series"]:
            metric, _, labels = re.sub(r'job=".*?", ', "", item["series"]).removesuffix("}").partition("{")
            series.append(item | {"series": f'{metric}{{namespace="{namespace}",job="{job}",{labels}}}'})
        query = 'count(count by (alertname) (ALERTS{alertstate="firing", release="staging"})) or vector(0)'
        check = {
            "expr": query,
            "eval_time": "40m",
            "exp_samples": [{"labels": "{}", "value": expected_count}],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    tests = [
        build_test("default", "staging-tocsin-policy", len(rules["groups"][0]["rules"])),
        build_test("default", "production-tocsin-policy", 0),
        build_test("other", "staging-tocsin-policy", 0),
    ]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    command = [find_system_program("promtool"), "test", "rules", tmp_path / "cases.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_dashboard_is_rendered_unchanged():
    objects = render_chart(ALL_FEATURES)
    assert (
        objects["ConfigMap"]["tocsin-dashboard"]["data"]["tocsin.json"]
        == (CHART / "files/dashboard.json").read_text()
    )


@pytest.fixture
def cluster(supervisor):
    """Run a Kubernetes API server without nodes. Yield an HTTP client and Helm's environment variables."""
    directory, token, authority = supervisor.data_directory.path, secrets.token_hex(16), trustme.CA()
    etcd, peer, port = map(supervisor.data_directory.allocate_port, ("etcd", "etcd-peer", "api"))
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    url = f"https://{HOST}:{port}"

    def start_program(name, flags, is_ready, tier):
        command = [find_program(name), *(f"--{flag}={value}" for flag, value in flags.items())]
        supervisor.start(
            Program(name, command, is_ready, tier, signal.SIGKILL, options={"cwd": directory, "env": {}})
        )

    def is_ready():
        try:
            return http.get("/readyz").is_success
        except httpx.TransportError:
            return False

    etcd_flags = {
        "listen-client-urls": f"http://{HOST}:{etcd}",
        "advertise-client-urls": f"http://{HOST}:{etcd}",
        "listen-peer-urls": f"http://{HOST}:{peer}",
    }
    api_server_flags = {
        "etcd-servers": f"http://{HOST}:{etcd}",
        "bind-address": HOST,
        "advertise-address": HOST,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": "server.pem",
        "tls-private-key-file": "server.pem",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": url,
        "service-account-key-file": "server.pem",
        "service-account-signing-key-file": "server.pem",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    trust, headers = (
        ssl.create_default_context(cafile=directory / "ca.pem"),
        {"Authorization": f"Bearer {token}"},
    )
    with httpx.Client(base_url=url, verify=trust, headers=headers, trust_env=False, timeout=30) as http:
        start_program("etcd", etcd_flags, lambda: is_http_ok(etcd, "/health"), Tier.STORAGE)
        start_program("kube-apiserver", api_server_flags, is_ready, Tier.SERVICE)
        supervisor.wait_until_ready()
        yield (
            http,
            {
                "HELM_KUBEAPISERVER": url,
                "HELM_KUBETOKEN": token,
                "HELM_KUBECAFILE": str(directory / "ca.pem"),
                "HOME": str(directory),
            },
        )


def create_custom_resource_definition(http, group, version, kind):
    """Create a stub CRD for `kind`. The stub accepts any fields, so its objects are not validated."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    http.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=body).raise_for_status()


def test_chart_installs_and_upgrades_under_restricted_pod_security(cluster):
    http, env = cluster
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    http.post(
        "/api/v1/namespaces", json={"metadata": {"name": "notify", "labels": labels}}
    ).raise_for_status()
    http.post(
        "/api/v1/namespaces/notify/serviceaccounts", json={"metadata": {"name": "default"}}
    ).raise_for_status()
    create_custom_resource_definition(http, "keda.sh", "v1alpha1", "ScaledObject")
    create_custom_resource_definition(http, "monitoring.coreos.com", "v1", "ServiceMonitor")
    create_custom_resource_definition(http, "monitoring.coreos.com", "v1", "PrometheusRule")

    def list_objects(api, plural):
        return http.get(f"/apis/{api}/namespaces/notify/{plural}").json()["items"]

    # A hook would never finish without nodes, so the Jobs are submitted separately below.
    release = ["tocsin", CHART, "--namespace=notify", "--no-hooks", "--qps=200"]
    assert "STATUS: deployed" in run_program("helm", "install", *release, env=env).stdout
    assert (
        len(list_objects("apps/v1", "deployments"))
        == len(list_objects("policy/v1", "poddisruptionbudgets"))
        == DEPLOYMENT_COUNT
    )
    upgraded = run_program("helm", "upgrade", *release, "-f-", input=json.dumps(ALL_FEATURES), env=env)
    assert "REVISION: 2" in upgraded.stdout and not upgraded.stderr
    assert len(list_objects("keda.sh/v1alpha1", "scaledobjects")) == DEPLOYMENT_COUNT - len(UNSCALED)
    assert len(list_objects("networking.k8s.io/v1", "ingresses")) == 1

    strict_dry_run = {"fieldValidation": "Strict", "dryRun": "All"}
    objects = render_chart(ALL_FEATURES)
    for job in objects["Job"].values():
        job["metadata"]["namespace"] = "notify"
        response = http.post("/apis/batch/v1/namespaces/notify/jobs", params=strict_dry_run, json=job)
        assert response.is_success, response.text
    for workload in [*objects["Job"].values(), *objects["Deployment"].values()]:
        pod = {"metadata": {"name": "trial"}, "spec": get_pod_spec(workload)}
        response = http.post("/api/v1/namespaces/notify/pods", params=strict_dry_run, json=pod)
        assert response.is_success, response.text
