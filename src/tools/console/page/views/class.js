// The class: its QR code and its students for the teacher, and a client's settings for a student.

import { act, latest, notify, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { link, redraw, state } from "../core/state.js";
import { rich, t } from "../core/words.js";
import { isStudent } from "../live/votes.js";
import { button, fields, foreign, form, hint, labelled, panel, select } from "../widgets/basics.js";
import { copyable } from "../widgets/command.js";
import { ask } from "../widgets/dialog.js";

/** A hundred students may have this view open, and only their own requests change it. */
const ACCOUNT_AGE_MS = 5000;
let isAsking = false;

export function classroom() {
  if (!state.session.role) return hint(rich("class.none"));
  const known = latest("class", {}, isStudent() ? ACCOUNT_AGE_MS : undefined).data;
  if (!known) return hint(t("frame.loading"));
  return isStudent() ? client(known) : h(".class", invitation(known), roster(known));
}

function invitation({ link, code, locked }) {
  const qr = h("img", { src: "api/class/qr", alt: t("class.qr"), "data-key": link });
  return panel(
    t("class.invitation"),
    { class: "invitation" },
    locked ? hint(t("class.locked")) : qr,
    !locked && h("p", rich("class.by_hand", { url: new URL(link).host }), " ", h("b", code)),
  );
}

function roster({ students, locked }) {
  const toggle = () => act("class/lock", { locked: !locked });
  const remove = ({ id, name }) => {
    const submit = () => post("class/remove", { student: id });
    const action = t("class.remove");
    ask({ title: foreign(name), action, danger: true, submit }, h("p", t("class.removal")));
  };
  const entry = (student) =>
    h(
      "li",
      { "data-key": student.id },
      foreign(student.name),
      student.user && h("code", student.user),
      button("✕", () => remove(student), { "aria-label": t("class.remove") }),
    );
  return panel(
    t("class.students", { count: students.length }),
    { class: "roster", tools: button(locked ? t("class.unlock") : t("class.lock"), toggle) },
    students.length ? h("ul.scroller", students.map(entry)) : hint(t("class.nobody")),
  );
}

async function addTopic({ partitions }) {
  isAsking = true;
  redraw();
  await post("class/topic", { partitions: Number(partitions) }).catch((error) =>
    notify(error.message, "bad"),
  );
  isAsking = false;
  redraw();
}

function client({ name, account }) {
  const topics = Object.keys(account?.topics ?? {});
  const label = topics.length ? t("class.second_topic") : t("class.first_topic");
  const request = form(
    addTopic,
    { class: "topic-request" },
    labelled(
      t("class.partitions"),
      select(t("class.partitions"), [1, 2, 3], 2, { name: "partitions" }),
    ),
    h("button.primary", { disabled: isAsking }, label),
  );
  return [
    panel(
      t("class.own_client"),
      { class: "account", tools: foreign(name) },
      h("p", t("class.offer")),
      topics.length > 0 && settings(account, topics),
      topics.length < (account?.names.length ?? 1) && request,
    ),
    topics.length > 0 && examples(account, topics[0]),
  ];
}

function settings({ bootstrap, user, password, names }, topics) {
  const topicLink = (topic) => [h("a", { href: link("topic", { topic }) }, topic), " "];
  return fields(
    [t("class.bootstrap"), h("code", bootstrap)],
    [t("class.protocol"), h("code", "SASL_PLAINTEXT, PLAIN")],
    [t("class.user"), h("code", user)],
    [t("class.password"), h("code", password)],
    [t("class.topics"), topics.map(topicLink)],
    [t("class.groups"), h("code", names.join(", "))],
  );
}

/** Every value here is the console's own, of letters, digits and punctuation that need no quotes. */
function examples({ bootstrap, user, password }, topic) {
  const librdkafka = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "PLAIN",
    "sasl.username": user,
    "sasl.password": password,
  };
  const options = Object.entries(librdkafka).map(([name, value]) => `-X ${name}=${value}`);
  const kcat = `kcat -b ${bootstrap} ${options.join(" ")}`;
  const module = "org.apache.kafka.common.security.plain.PlainLoginModule";
  const file = [
    "security.protocol=SASL_PLAINTEXT",
    "sasl.mechanism=PLAIN",
    `sasl.jaas.config=${module} required username="${user}" password="${password}";`,
  ];
  const consumer = [
    `kafka-console-consumer.sh --bootstrap-server ${bootstrap}`,
    `--consumer.config student.properties --group ${user} --topic ${topic} --from-beginning`,
  ];
  const config = JSON.stringify({ "bootstrap.servers": bootstrap, ...librdkafka }, null, 4);
  const python = [
    "from confluent_kafka import Producer",
    `producer = Producer(${config})`,
    `producer.produce("${topic}", "hello")`,
    "producer.flush()",
  ];
  return [
    panel(
      t("class.with_kcat"),
      { class: "example" },
      hint(t("class.write")),
      copyable(`${kcat} -P -t ${topic}`),
      hint(t("class.read")),
      copyable(`${kcat} -C -t ${topic} -e`),
    ),
    panel(
      t("class.with_java"),
      { class: "example" },
      hint(rich("class.file")),
      copyable(file.join("\n")),
      copyable(consumer.join(" ")),
    ),
    panel(t("class.with_python"), { class: "example" }, copyable(python.join("\n"))),
  ];
}
