"""`zurau demo --class`: students watch, vote and use their own clients, and can break nothing."""

import json
import os
import pty
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
import zxingcpp
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition, admin
from playwright.sync_api import expect

from harness import PATIENCE, ZURAU, run, wait_until, zurau
from harness.classroom import LESSONS, misfits, recorded, replay, visit
from harness.process import ROOT
from harness.students import CLASS_ADDRESS, ClassDemo, Student, Writers

MARKUP = "<img src=x onerror=document.title=7>"
STUDENTS_MAY = {
    *(f"GET /api/{name}" for name in ("class", "group", "login", "messages", "recording")),
    *(f"GET /api/{name}" for name in ("session", "stream", "words", "znode")),
    *(f"GET /api/topic{name}" for name in ("", "/segments", "/settings")),
    *(f"POST /api/{name}" for name in ("session", "class/topic", "class/vote")),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    process = ClassDemo(tmp_path_factory.mktemp("class") / "demo.log")
    try:
        process.start()
        process.post("topic/create", topic="lecture", partitions=1, replicas=3)
        process.kcat("-P", "-t", "lecture", stdin="from the teacher\n")
        yield process
        process.stop()
        assert not process.directory.exists(), "something of the students outlives the demo"
    finally:
        process.kill()


@pytest.fixture(autouse=True)
def _dismiss(request):
    yield
    if "demo" in request.fixturenames:
        demo = request.getfixturevalue("demo")
        demo.post("demo/lesson", action="end")
        demo.post("class/lock", locked=False)
        for student in demo.get("class")["students"]:
            demo.post("class/remove", student=student["id"])


def refusal(student, name, /, **body):
    answer = student.request(f"/api/{name}", body)
    assert 400 <= answer.status < 500
    return answer.read().decode()


def decode_qr(pixels, width):
    picture = memoryview(bytes(pixels)).cast("B", (len(pixels) // width, width))
    return [code.text for code in zxingcpp.read_barcodes(picture)]


def listening(pids):
    """The addresses on which these processes accept connections."""
    # Connections close meanwhile, which `ls` outlives.
    links = run("ls", "-l", *(f"/proc/{pid}/fd" for pid in pids), check=False).stdout
    tables = [Path(f"/proc/{pids[0]}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for it in tables if it.exists() for row in it.read_text().splitlines()[1:]]
    ours = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    # Java's IPv4 addresses are mapped into IPv6.
    pairs = (it.removeprefix("0000000000000000FFFF0000").split(":") for it in ours)
    return {f"{'.'.join(map(str, bytes.fromhex(ip)[::-1]))}:{int(port, 16)}" for ip, port in pairs}


def test_only_the_students_console_and_listeners_leave_the_loopback(demo):
    student = Student(demo, "Ann")
    student.get_topic()
    open_to_class = {
        demo.class_url.removeprefix("http://"),
        *student.account["bootstrap"].split(","),
    }
    everything = listening([demo.pid, *demo.children])
    assert {it for it in everything if not it.startswith("127.0.0.1:")} == open_to_class
    assert (len(open_to_class), len(everything) > 15) == (4, True)
    assert all(it.startswith(f"{CLASS_ADDRESS}:") for it in open_to_class)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--class", "--class-address", "0.0.0.0"], "Students cannot call 0.0.0.0"),
        (["--class", "--dir", "kept"], "--dir"),
        (["--class", "--zookeeper", "127.0.0.1:1"], "--zookeeper"),
        (["--class-address", CLASS_ADDRESS], "--class"),
    ],
)
def test_a_class_that_would_be_unsafe_does_not_start(arguments, message):
    refused = zurau("demo", "--port", 0, *arguments, check=False)
    assert (refused.returncode, refused.stdout, message in refused.stderr) == (1, "", True)


def test_the_qr_codes_of_the_terminal_and_the_page_hold_the_join_link(demo, browser):
    lines = re.findall(r"(?m)^[ ▀▄█]{30,}$", demo.log())
    rows = [[it in f"█{half}" for it in line] for line in lines for half in "▀▄"]
    pixels = [255 * (not dark) for row in rows for _ in range(4) for dark in row for _ in range(4)]
    assert decode_qr(pixels, 4 * len(rows[0])) == [demo.join_link]

    with visit(browser, demo.link) as page:
        page.get_by_role("link", name="Class", exact=True).click()
        expect(page.locator(".invitation")).to_contain_text(demo.code)
        pixels = page.get_by_alt_text("The join link as a QR code").evaluate(
            """async (image) => {
                await image.decode();
                const canvas = new OffscreenCanvas(300, 300).getContext("2d");
                canvas.drawImage(image, 0, 0, 300, 300);
                return [...canvas.getImageData(0, 0, 300, 300).data].filter((_, at) => at % 4 == 0);
            }"""
        )
    assert decode_qr(pixels, 300) == [demo.join_link]


def test_the_passwords_are_private_and_go_when_the_terminal_is_closed(tmp_path):
    terminal, device = pty.openpty()
    command = ["setsid", "--ctty", "setpriv", "--pdeathsig", "KILL", "env", f"TMPDIR={tmp_path}"]
    command += [ZURAU, "demo", "--class", "--class-address", CLASS_ADDRESS, "--port=0"]
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device) as process:
        os.close(device)
        with open(terminal, "rb") as screen:
            assert any(b"Ctrl-C" in line for line in screen)
            (directory,) = tmp_path.glob("zurau-demo-*")
            assert directory.stat().st_mode & 0o777 == 0o700
        process.wait(PATIENCE)
    assert not directory.exists()


def routes():
    """Every path of the console, from its source, so that a new one is tried too."""
    for file in (ROOT / "src/tools/console/api").rglob("*.rs"):
        for path in re.findall(r'\.route\(\s*"([^"]+)"', file.read_text()):
            yield path if path.startswith("/api/") else f"/api/{file.stem}{path}"


def status(url, method, path, headers):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
    body = '{"fault": "kill", "broker": 1, "topic": "lecture", "action": "begin", "name": "isr"}'
    connection.request(method, path, body, {"Content-Type": "application/json", **headers})
    with connection.getresponse() as answer:
        return answer.status


def test_a_student_is_refused_every_action_of_the_console(demo):
    student, paths = Student(demo, "Mallory"), set(routes())
    assert {"/api/demo/fault", "/api/demo/lesson", "/api/topic/delete", "/api/class/lock"} < paths
    # The teacher's cookie is worth nothing in the students' network.
    both = {"Cookie": f"{student.headers['Cookie']}; {demo.headers['Cookie']}"}
    for path in paths:
        for method in ("GET", "POST", "PUT", "DELETE"):
            is_public = path in ("/api/session", "/api/login", "/api/words")
            if f"{method} {path}" not in STUDENTS_MAY:
                assert status(demo.class_url, method, path, both) == 403, (method, path)
            elif not is_public:
                assert status(demo.class_url, method, path, {}) == 401, (method, path)
            if not is_public and path not in ("/api/class/topic", "/api/class/vote"):
                assert status(demo.url, method, path, student.headers) == 401, (method, path)

    token = demo.link.partition("token=")[2]
    refusal(demo.visitor(), "session", token=token)
    assert demo.link.endswith(token)
    assert student.get("session")["read_only"]
    assert student.get("messages", topic="lecture")["messages"]
    assert student.request("/api/messages?topic=%5F_consumer_offsets").status == 403
    replica = {"topic": "lecture", "partition": 0, "broker": 1}
    listings = [it.get("topic/segments", **replica).keys() for it in (demo, student)]
    assert listings[0] - listings[1] == {"directory"}
    assert demo.pushed("lesson") is None
    assert {it["process"] for it in demo.pushed("conditions").values()} == {"running"}


def test_joining_needs_the_code_and_a_name_and_the_teacher_decides_who_stays(demo):
    visitor = demo.visitor()
    assert "not the code" in refusal(visitor, "session", code="abcdefgh", name="Ann")
    assert "1 to 40 characters" in refusal(visitor, "session", code=demo.code, name="a" * 41)
    assert "length limit" in refusal(visitor, "session", code=demo.code, name="a" * 2000)
    student = Student(demo, " Ann ")
    student.post("session", code=f" {demo.code.upper()} ", name="Ann again")
    (entry,) = demo.get("class")["students"]
    assert entry["name"] == "Ann"

    demo.post("class/lock", locked=True)
    assert "nobody else" in refusal(visitor, "session", code=demo.code, name="Bo")
    topic, stream = student.get_topic(), student.follow()
    demo.post("class/remove", student=entry["id"])
    stream.join(PATIENCE)
    assert (stream.is_alive(), student.get("session")) == (False, None)
    assert deliver(student, "lecture") == KafkaError.TOPIC_AUTHORIZATION_FAILED
    assert read(student, "lecture") == KafkaError.GROUP_AUTHORIZATION_FAILED
    wait_until(lambda: topic not in demo.pushed("layout")["topics"], "the topic's deletion")


def test_a_students_requests_and_streams_are_bounded_and_cost_the_others_nothing(demo):
    greedy, modest = Student(demo, "Greedy"), Student(demo, "Modest")
    oldest, *others = (greedy.follow() for _ in range(4))
    oldest.join(PATIENCE)
    assert [it.is_alive() for it in (oldest, *others)] == [False, True, True, True]
    with ThreadPoolExecutor(20) as pool:
        assert 429 in set(pool.map(lambda _: greedy.request("/api/class").status, range(400)))
    assert modest.get("class")["name"] == "Modest"


def deliver(student, topic, value=b"hello", **settings):
    """The error code of one record, or `None`."""
    producer, errors = Producer(student.settings(**settings)), []
    producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(PATIENCE) == 0
    return errors[0] and errors[0].code()


def read(student, topic, group=None):
    """The first record's value, or an error code."""
    settings = {"group_id": group or student.account["user"], "auto_offset_reset": "earliest"}
    consumer = Consumer(student.settings(**settings, enable_auto_commit=False))
    try:
        consumer.subscribe([topic])
        record = consumer.poll(PATIENCE)
        if record.error():
            return record.error().code()
        consumer.commit(record, asynchronous=False)
        return record.value()
    finally:
        consumer.close()


def test_a_students_client_uses_its_own_topics_and_reads_the_lessons(demo):
    student = Student(demo, "Ann")
    assert "1 to 3 partitions" in refusal(student, "class/topic", partitions=4)
    first, second = student.get_topic(3), student.get_topic()
    assert "may have 2 topics" in refusal(student, "class/topic", partitions=1)
    assert deliver(student, first, enable_idempotence=True) is None
    assert read(student, first) == b"hello"
    assert read(student, "lecture") == b"from the teacher"

    def of_clients():
        lines = recorded(demo.request("/api/recording").read().decode()).splitlines()[2:]
        messages = [it[4] for it in map(json.loads, lines) if it[2] == "messages"]
        return [it for it in messages if it["name"] in ("JoinGroup", "OffsetCommit")]

    # A recording drops these first, and a lesson does not take them for its own.
    assert all(it["student"] and it["routine"] for it in wait_until(of_clients, "the trace"))

    producer = Producer(student.settings(transactional_id=student.account["user"]))
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    producer.produce(second, b"once")
    producer.commit_transaction(PATIENCE)
    assert read(student, second, group=second) == b"once"


def test_a_students_client_can_change_nothing_that_is_not_its_own(demo):
    student, classmate = Student(demo, "Mallory"), Student(demo, "Ann")
    own, other = student.get_topic(), classmate.get_topic()
    for topic in ("lecture", other, f"{own}0", "new", "__consumer_offsets"):
        assert deliver(student, topic) == KafkaError.TOPIC_AUTHORIZATION_FAILED, topic
    assert read(student, "__consumer_offsets") == KafkaError.TOPIC_AUTHORIZATION_FAILED
    for group in ("readers", other, f"{own}-c"):
        assert read(student, "lecture", group) == KafkaError.GROUP_AUTHORIZATION_FAILED, group
    with pytest.raises(KafkaException, match="TRANSACTIONAL_ID_AUTHORIZATION_FAILED"):
        Producer(student.settings(transactional_id=other)).init_transactions(PATIENCE)

    def setting(kind, resource, name, value):
        entry = admin.ConfigEntry(name, value, incremental_operation=admin.AlterConfigOpType.SET)
        change = admin.ConfigResource(kind, resource, incremental_configs=[entry])
        return client.incremental_alter_configs([change])

    client = admin.AdminClient(student.settings())
    everything = admin.AclBinding("topic", "*", "literal", f"User:{own}", "*", "all", "allow")
    attempts = [
        client.create_topics([admin.NewTopic(f"{own}-b", 100)]),
        client.create_partitions([admin.NewPartitions(own, 100)]),
        client.delete_topics(["lecture"]),
        client.delete_records([TopicPartition("lecture", 0, 1)]),
        client.delete_consumer_groups(["readers"]),
        client.create_acls([everything]),
        setting("topic", own, "retention.bytes", "-1"),
        setting("broker", "1", "min.insync.replicas", "3"),
    ]
    for attempt in attempts:
        (outcome,) = attempt.values()
        assert "AUTHORIZATION_FAILED" in str(outcome.exception(PATIENCE)), attempt

    file = demo.log_file.with_name("student.properties")
    file.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n"
        "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required "
        f'username="{own}" password="{student.account["password"]}";\n'
    )
    server = ["--bootstrap-server", student.account["bootstrap"]]
    quota = ["--entity-type", "users", "--entity-name", own, "--add-config", "producer_byte_rate=9"]
    for tool in (
        ["configs", "--alter", *quota, "--command-config"],
        [
            "leader-election",
            "--election-type",
            "unclean",
            "--all-topic-partitions",
            "--admin.config",
        ],
    ):
        refused = zurau(*tool, file, *server, check=False)
        assert (refused.returncode, "authoriz" in refused.stderr.lower()) == (1, True), refused

    assert zurau("topics", "--list", *server, "--command-config", file).stdout.count("__") == 0
    file.write_text(file.read_text().replace(f'"{own}"', f'"{other}"'))
    assert zurau("topics", "--list", *server, "--command-config", file, check=False).returncode
    assert demo.kcat("-C", "-t", "lecture", "-e") == "from the teacher\n"


def test_neither_a_new_client_id_nor_a_new_connection_escapes_a_students_quota(demo):
    student = Student(demo, "Greedy")
    topic, began = student.get_topic(), time.monotonic()
    # At 64 KiB a second, with one second saved up, the last must wait for the first two.
    for number in range(3):
        assert deliver(student, topic, bytes(192 << 10), client_id=f"disguise-{number}") is None
    assert time.monotonic() - began >= 5


def test_a_students_topic_keeps_to_its_share_of_the_disk(demo):
    topic = Student(demo, "Greedy").get_topic()
    # The teacher's client has no quota, so this takes no minutes.
    demo.kcat("-P", "-t", topic, stdin=("x" * 9999 + "\n") * 500)

    def stored():
        return [sum(size_of(log) for log in folder.glob("*.log*")) for folder in folders]

    def size_of(file):
        try:
            return file.stat().st_size
        except FileNotFoundError:
            return 0

    folders = list(demo.directory.glob(f"broker-*/data/{topic}-0"))
    wait_until(lambda: max(stored()) <= 1536 << 10, "retention")
    assert len(folders) == 3


def join(page, name):
    page.get_by_label("Your name").fill(name)
    page.get_by_role("button", name="Join", exact=True).click()
    expect(page.locator(".status")).to_contain_text("Read-only")


def test_a_phone_gets_commands_that_work_and_what_a_student_writes_stays_text(demo, browser):
    with visit(browser, demo.join_link) as phone, visit(browser, demo.link) as teacher:
        phone.set_viewport_size({"width": 360, "height": 740})
        join(phone, MARKUP)
        phone.get_by_role("link", name="Class", exact=True).click()
        phone.get_by_label("Partitions").select_option("1")
        phone.get_by_role("button", name="Get my topic").click()
        expect(phone.locator(".example code").first).to_contain_text("kcat")
        assert misfits(phone) == []
        write, read_back, _, _, python = phone.locator(".example .command code").all_inner_texts()
        topic = write.split()[-1]
        run("sh", "-c", f'{write} -X client.id="$0" -k "$0"', MARKUP, stdin=f"</script>{MARKUP}\n")
        exec(python, {})
        assert run("sh", "-c", read_back).stdout == f"</script>{MARKUP}\nhello\n"

        teacher.get_by_role("link", name="Class", exact=True).click()
        expect(teacher.locator(".roster li")).to_contain_text(f"{MARKUP}{topic}")
        teacher.goto(f"{demo.url}/#messages?topic={topic}")
        expect(teacher.locator("tbody tr").last).to_contain_text(f"</script>{MARKUP}")

        # The teacher shows the student's partition, which puts its records into the recording.
        saved = demo.log_file.with_name("markup.html")
        with demo.request(f"/api/stream?topic={topic}"):

            def is_recorded():
                saved.write_bytes(demo.request("/api/recording").read())
                return f"</script>{MARKUP}" in recorded(saved.read_text())

            wait_until(is_recorded, "the record in the recording")
        assert (phone.title(), teacher.title()) == ("zurau", "zurau")
        assert teacher.locator("main img").count() == 0

    assert MARKUP not in saved.read_text()
    with replay(browser, saved) as page:
        page.keyboard.press("End")
        page.locator(".cell").first.click()
        expect(page.locator(".inspector")).to_contain_text(f"</script>{MARKUP}")
        assert (page.title(), page.locator("main img").count()) == ("zurau", 0)


def awaited(demo):
    """Waits until the lesson waits for its teacher, or has ended, and gives its beats."""

    def look():
        beats = demo.beats()
        last = next((it for it in reversed(beats) if it["beat"] != "show"), {"beat": None})
        assert last["beat"] != "failed", beats[-4:]
        return last["beat"] in ("step", "pause", "recap") and (last, len(beats))

    return wait_until(look, "the lesson", 4 * PATIENCE)


@pytest.mark.apart
@pytest.mark.timeout(900)
def test_a_hundred_students_follow_a_lesson_and_vote_while_thirty_clients_produce(demo, browser):
    students = [Student(demo, f"Pupil {number}") for number in range(100)]
    writers = Writers(students[:30], partitions=2)
    streams = [student.follow("lesson", "class") for student in students]

    def cast(number):
        student = students[number]
        beats = lambda: (student.seen.get("lesson") or {}).get("beats", [])  # noqa: E731
        wait_until(lambda: step in beats(), "the question")
        student.post("class/vote", question=step["id"], choice=1 + (number < 30))

    with visit(browser, demo.link) as teacher, visit(browser, demo.join_link) as phone:
        phone.set_viewport_size({"width": 360, "height": 740})
        join(phone, "Pupil with a phone")
        teacher.get_by_role("link", name="Lessons").click()
        teacher.locator("[data-lesson=controller-failover]").get_by_role("button").click()
        questions = []
        while (step := awaited(demo)[0])["beat"] != "recap":
            if step["beat"] == "step" and step["choices"]:
                questions.append(step["id"])
                with ThreadPoolExecutor(20) as pool:
                    list(pool.map(cast, range(100)))
                assert "already" in refusal(
                    students[0], "class/vote", question=step["id"], choice=1
                )
                expect(phone.locator(".turnout")).to_have_text("100 of 101 have voted")
                phone.locator(".choice").nth(1).click()
                expect(teacher.locator(".turnout")).to_have_text("101 of 101 have voted")
                expect(teacher.locator(".votes")).to_have_count(0)
            seen = len(demo.beats())
            teacher.locator(".lesson > footer button").last.click()
            wait_until(lambda: len(demo.beats()) > seen, "the cue")  # noqa: B023
            if step["beat"] == "step" and step["choices"]:
                tally = ["70", "31", *["0"] * (len(step["choices"]) - 2)]
                for page in (teacher, phone):
                    expect(page.locator(".why")).to_be_visible(timeout=4000 * PATIENCE)
                    expect(page.locator(".choice .votes")).to_have_text(tally)
                    expect(page.locator(".findings .held").first).to_be_visible()

    assert len(questions) >= 3
    for student in students:
        wait_until(lambda it=student: it.seen["lesson"]["beats"][-1]["beat"] == "recap", "the end")
        assert student.seen["class"]["questions"][str(questions[0])]["counts"][:2] == [70, 31]
    assert all(stream.is_alive() for stream in streams)

    saved = demo.log_file.with_name("lesson.html")
    saved.write_bytes(students[0].request("/api/recording").read())
    secrets = ["Pupil", demo.code, students[0].account["password"]]
    assert [it for it in secrets if it in recorded(saved.read_text())] == []
    with replay(browser, saved) as page:
        page.keyboard.press("End")
        wait_until(lambda: page.locator(".why").count() or page.keyboard.press("PageUp"), "a step")
        expect(page.locator(".choice .votes").first).to_have_text("70")

    demo.post("demo/lesson", action="end")
    writers.close(PATIENCE)
    assert all(len(it) > 5 and not any(it) for it in writers.outcomes.values()), writers.outcomes


@pytest.mark.apart
@pytest.mark.timeout(1800)
def test_every_lesson_passes_while_a_class_produces(tmp_path):
    demo = ClassDemo(tmp_path / "demo.log")
    try:
        demo.start("--ensemble")
        writers = Writers([Student(demo, f"Pupil {number}") for number in range(30)], partitions=2)
        for name in LESSONS:
            demo.post("demo/lesson", action="begin", name=name)
            while (waiting := awaited(demo))[0]["beat"] != "recap":
                demo.post("demo/lesson", action="cue", prediction=None, after=waiting[1])
            demo.post("demo/lesson", action="end")
        writers.close(PATIENCE)
    finally:
        demo.kill()


@pytest.mark.apart
def test_the_address_is_found_among_the_interfaces(tmp_path):
    """In a network namespace of its own, whose interfaces lead nowhere."""
    script = """
        ip link set lo up
        "$0" demo --class --port 0 2>&1
        add() { ip link add "$1" type veth peer name "$1p"; ip link set "$1p" up
                ip addr add "$2" dev "$1"; ip link set "$1" up; }
        add docker0 172.17.0.1/16; add eth0 10.1.2.3/24; add wlan0 192.168.7.7/24
        until [ "$(ip -o link | grep -c 'state UP')" = 6 ]; do sleep 0.1; done
        "$0" demo --class --port 0 2>&1
        ip link del eth0
        "$0" demo --class --brokers 1 > "$TMPDIR/log" 2>&1 &
        until grep '^join=' "$TMPDIR/log"; do kill -0 $! || exit; sleep 0.1; done
        kill $! && wait $!
    """
    namespace = ["env", f"TMPDIR={tmp_path}", "unshare", "--map-root-user", "--net"]
    none, several, link = run(
        *namespace, "sh", "-c", script, ZURAU, timeout=200
    ).stdout.splitlines()
    assert "on no private IPv4 network" in none
    assert several.endswith("--class-address: 10.1.2.3 (eth0), 192.168.7.7 (wlan0)")
    assert link.startswith("join=http://192.168.7.7:8048/#join?code=")
