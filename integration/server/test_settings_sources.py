"""Where settings come from: files as people save them, placeholders, overrides and Java's -D."""

import json
import re
import shlex

import pytest

from harness import ZURAU, Error, run
from harness.process import ROOT

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
PROVIDER = "org.apache.kafka.common.config.provider.{}ConfigProvider"
PROVIDERS = {
    "config.providers": "file, dir,env",
    "config.providers.file.class": PROVIDER.format("File"),
    "config.providers.dir.class": PROVIDER.format("Directory"),
    "config.providers.env.class": PROVIDER.format("EnvVar"),
}
INLINE = "listener.name.sasl_plaintext.plain.sasl.jaas.config"
JAAS_FILE = "-Djava.security.auth.login.config"


@pytest.fixture
def broker(new_cluster):
    return new_cluster(1, start=False)[1]


@pytest.fixture
def guarded(broker):
    """Its only listener asks for a PLAIN login."""
    broker.settings |= {
        "listeners": f"SASL_PLAINTEXT://{broker.address}",
        "security.inter.broker.protocol": "SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
    }
    return broker


def module(**users):
    options = " ".join(f'user_{name}="{password}"' for name, password in users.items())
    return f'{PLAIN} username="self" password="own" user_self="own" {options};'


def start(broker, *variables):
    broker.launch(wrapper=["env", *variables])
    broker.wait_until_serving()


def logs_in(broker, user, password):
    with broker.wire() as wire:
        wire.call("SaslHandshake", 1, mechanism="PLAIN")
        token = f"\0{user}\0{password}".encode()
        return wire.call("SaslAuthenticate", 1, auth_bytes=token).error_code == Error.NONE


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-8-sig"])
def test_a_password_is_the_same_in_latin_1_and_in_utf_8(guarded, encoding):
    guarded.settings[INLINE] = module(shop="grüße à toi")
    file = guarded.write_settings()
    file.write_text(file.read_text(), encoding=encoding)
    guarded.spawn([ZURAU, "server", file])
    guarded.wait_until_serving()
    assert logs_in(guarded, "shop", "grüße à toi")


def test_a_jaas_file_may_end_its_lines_with_carriage_returns(guarded, tmp_path):
    file = tmp_path / "jaas.conf"
    file.write_bytes(f"// Users\rKafkaServer {{\r{module(shop='s')} // shop\r}};\r".encode())
    start(guarded, f"KAFKA_OPTS={JAAS_FILE}={file}")
    assert logs_in(guarded, "shop", "s")


def test_providers_and_system_properties_supply_the_brokers_passwords(guarded, tmp_path):
    (tmp_path / "secrets.properties").write_text("shop=from-${file}\n")
    (tmp_path / "till").write_text("from-dir")
    placeholders = {
        "shop": f"${{file:{tmp_path}/secrets.properties:shop}}",
        "till": f"${{dir:{tmp_path}:till}}",
        "desk": "${env:DESK}",
        "door": "from-${door.password}",
    }
    guarded.settings |= PROVIDERS | {INLINE: module(**placeholders)}
    start(guarded, "DESK=from-env", "KAFKA_OPTS=-Ddoor.password=java")

    passwords = {
        "shop": "from-${file}",
        "till": "from-dir",
        "desk": "from-env",
        "door": "from-java",
    }
    for user, password in passwords.items():
        assert logs_in(guarded, user, password), user
        assert not logs_in(guarded, user, placeholders[user]), user
    assert "Unknown" not in guarded.log()


def test_the_tools_resolve_their_client_settings(guarded, tmp_path):
    guarded.settings[INLINE] = module(shop="s3cret")
    guarded.start()
    client = PROVIDERS | {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.kerberos.service.name": "kafka",
        "sasl.jaas.config": f'{PLAIN} username="${{user}}" password="${{env:SHOP}}";',
    }
    file = tmp_path / "client.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in client.items()))
    server = ["--bootstrap-server", guarded.address]
    tool = ["env", "KAFKA_OPTS=-Duser=shop", "SHOP=s3cret", ZURAU]

    writing = ["--topic", "orders", "--producer.config", file]
    assert run(*tool, "console-producer", *server, *writing, stdin="a\n").stderr == ""
    listing = ["topics", *server, "--list", "--command-config", file]
    assert run(*tool, *listing).stdout == "orders\n"
    unresolved = run(ZURAU, *listing, check=False)
    assert unresolved.returncode == 1
    assert "Cannot resolve ${user} in sasl.jaas.config" in unresolved.stderr


@pytest.mark.parametrize(
    ("placeholder", "changes", "cause"),
    [
        ("${file:DIR/secrets:shop}", {"config.providers": None}, "does not list file"),
        ("${file:DIR/absent:shop}", {}, "No such file"),
        ("${file:DIR/secrets:shpo}", {}, "has no shpo"),
        ("${file:DIR/secrets:shop}", {"config.providers.file.class": "my.Vault"}, "must be"),
        ("${dir:DIR:secrets}", {"config.providers.dir.param.allowed.paths": ROOT}, "outside"),
        ("${env:PATH}", {"config.providers.env.param.allowlist.pattern": "P.T"}, "not match"),
        ("${env:NEVER_SET}", {}, "NEVER_SET is not set"),
        ("${shop.password}", {}, "-Dshop.password"),
    ],
)
def test_an_unresolved_placeholder_stops_the_start(guarded, tmp_path, placeholder, changes, cause):
    (tmp_path / "secrets").write_text("shop=s\n")
    placeholder = placeholder.replace("DIR", str(tmp_path))
    guarded.settings |= PROVIDERS | changes | {INLINE: module(shop=placeholder)}
    sentence = guarded.fail_to_start()
    assert f"Cannot resolve {placeholder} in {INLINE}" in sentence
    assert cause in sentence


def test_a_jaas_file_takes_system_properties(guarded, tmp_path):
    file = tmp_path / "jaas.conf"
    file.write_text(f"KafkaServer {{ {module(shop='${shop.password}')} }};")
    start(guarded, f"KAFKA_OPTS={JAAS_FILE}={file}", "KAFKA_HEAP_OPTS=-Dshop.password=s3cret")
    assert logs_in(guarded, "shop", "s3cret")
    assert not logs_in(guarded, "shop", "${shop.password}")
    guarded.stop()

    guarded.launch(wrapper=["env", f"KAFKA_OPTS={JAAS_FILE}={file}"])
    assert guarded.wait() == 1
    assert f"Cannot resolve ${{shop.password}} in the option user_shop of {file}" in guarded.log()


@pytest.mark.parametrize(
    "variables",
    [
        ["KAFKA_HEAP_OPTS=-Xmx1g OPTION=FILE"],
        ["KAFKA_JVM_PERFORMANCE_OPTS=OPTION=FILE"],
        ["KAFKA_JMX_OPTS=OPTION=file:FILE"],
        ["KAFKA_LOG4J_OPTS=OPTION==FILE"],
        ["EXTRA_ARGS=-name kafkaServer OPTION=FILE"],
        ["JAVA_TOOL_OPTIONS=-Dother='a b' OPTION=\"FILE\""],
        ["KAFKA_OPTS=OPTION=/absent", "_JAVA_OPTIONS=OPTION=FILE"],
        ["KAFKA_HEAP_OPTS=OPTION=/absent", "KAFKA_OPTS=OPTION=FILE"],
    ],
    ids=str,
)
def test_any_variable_that_reaches_java_can_name_the_jaas_file(guarded, tmp_path, variables):
    file = tmp_path / "jaas.conf"
    file.write_text(f"KafkaServer {{ {module(shop='s')} }};")
    start(
        guarded,
        *(it.replace("OPTION=", f"{JAAS_FILE}=").replace("FILE", str(file)) for it in variables),
    )
    assert logs_in(guarded, "shop", "s")


def test_log_dir_and_log_dirs_must_agree(broker, tmp_path):
    sentence = broker.fail_to_start("--override", f"log.dir={tmp_path}")
    assert f"log.dir is {tmp_path}, but log.dirs is {broker.log_dir}" in sentence
    assert not broker.log_dir.exists()
    broker.start("--override", f"log.dir={broker.log_dir}/")


@pytest.mark.parametrize(
    ("override", "winner"),
    [("log.retention.hours=-1", "log.retention.ms"), ("port=0", "listeners")],
)
def test_an_override_that_would_lose_to_the_file_stops_the_start(broker, override, winner):
    broker.settings["log.retention.ms"] = 1000
    assert f"the file sets {winner}" in broker.fail_to_start("--override", override)


def test_settings_that_put_nothing_at_risk_do_not_stop_the_start(broker):
    builder = "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder"
    broker.settings |= {
        "metric.reporters": "my.Reporter",
        "my.reporter.password": "${vault:reporter}",
        "kafka.metrics.reporters": "my.Other",
        "sasl.kerberos.service.name": "kafka",
        "sasl.login.refresh.buffer.seconds": 10,
        "delegation.token.expiry.time.ms": 1000,
        "principal.builder.class": builder,
    }
    broker.start()
    assert "Ignoring metric.reporters" in broker.log()


def assert_serves_its_old_data(broker, command):
    """`command` is given the settings file."""
    broker.cluster.start()
    topic = broker.cluster.create_topic()
    broker.cluster.write(topic, [b"kept"])
    broker.stop()
    broker.spawn(command(broker.write_settings()))
    broker.wait_until_serving()
    assert broker.cluster.values(topic) == [b"kept"]


def test_the_service_keeps_the_data_where_the_file_says(broker, tmp_path):
    unit = (ROOT / "config/zurau.service").read_text().replace("\\\n", "")
    # Whatever the unit says of its state directory must stay inside this test's folder.
    unit = unit.replace("/var/lib/zurau", str(tmp_path))
    _, subcommand, _, *flags = shlex.split(re.findall(r"^ExecStart=(.*)", unit, re.MULTILINE)[0])
    assert_serves_its_old_data(broker, lambda file: [ZURAU, subcommand, file, *flags])


def test_the_image_keeps_the_data_where_a_mounted_file_says(broker, tmp_path):
    image = (ROOT / "Dockerfile").read_text().partition("AS broker")[2]
    image = image.replace("/data", str(tmp_path)).replace(":9404", ":0")
    variables = re.findall(r"^ENV (.*)", image, re.MULTILINE)[0].split()
    subcommand, _, *flags = json.loads(re.findall(r"^CMD (.*)", image, re.MULTILINE)[0])
    assert_serves_its_old_data(
        broker, lambda file: ["env", *variables, ZURAU, subcommand, file, *flags]
    )


def test_the_threads_of_one_listener_do_not_stop_the_start(new_cluster):
    cluster = new_cluster(size=1, settings={"listener.name.plaintext.num.network.threads": 8})
    with cluster[1].wire() as wire:
        assert wire.is_served()
