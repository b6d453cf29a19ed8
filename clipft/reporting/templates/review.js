"use strict";
// An edit is DROP, or the texts that a card is to have. Users' text reaches the page only as `textContent`.
const DROP = "drop", MOST_CHOICES = 12;
const $ = (selector, within = document) => within.querySelector(selector);
const data = JSON.parse($("#data").textContent), cards = data.cards, view = $("#view"), stage = $("#stage");
const isAudit = "rows" in data, storageKey = `clipft-${data.id}`;
const inOrder = [...document.querySelectorAll("[data-card]")].map(element =>
  Object.assign(cards[element.dataset.card], { element, number: element.dataset.card }));

// `history` holds, for each action, the earlier edits of the cards that it changed.
let state = { edits: {}, history: [], saved: "", folder: $("#folder").value }, current = inOrder[0];

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    $("#warning").textContent = "This browser does not keep your edits, so save before you leave the page.";
  }
}

const load = () => withStorage(storage => { state = JSON.parse(storage.getItem(storageKey)) ?? state; });

function changed() {
  withStorage(storage => storage.setItem(storageKey, JSON.stringify(state)));
  draw();
}

// Deciding

const editOf = card => state.edits[card.number];
const textsOf = card => Array.isArray(editOf(card)) ? editOf(card) : null;
const adviceFor = card => card.is_unwanted ? DROP : card.suggested.length ? card.suggested : undefined;
const folded = name => name.toLowerCase().replace(/[\s_]+/g, "");  // as `class_of`
const isKept = card => textsOf(card)?.[0] === card.label;

function classes() {
  const made = cards.flatMap(card => card.takes === "class" && textsOf(card) || []);
  return [...new Set([...data.classes, ...made])];
}

function decide(pairs) {
  const before = {};
  const set = (card, edit) => {
    if (!(card.number in before)) before[card.number] = editOf(card) ?? null;
    state.edits[card.number] = edit;
  };
  for (const [card, edit] of pairs) {
    // A picture with several labels has several cards, and is dropped or kept as a whole.
    for (const other of cards.filter(other => other.picture === card.picture && other !== card)) {
      if (edit === DROP || editOf(other) === DROP) set(other, edit === DROP ? DROP : undefined);
    }
    set(card, edit);
  }
  if (pairs.length) state.history.push(before);
  changed();
}

function decideAndGoOn(edit) {
  if (!edit) return;
  const following = shown()[shown().indexOf(current) + 1];
  decide([[current, edit]]);
  if (following) select(following);
}

function choose(text) {
  if (!data.multi_label) return decideAndGoOn([text]);
  const texts = textsOf(current) ?? current.suggested;
  const toggled = texts.includes(text) ? texts.filter(each => each !== text) : [...texts, text];
  decide([[current, toggled.length ? toggled : undefined]]);
}

// Saving

function fileName() {
  // Each state has a name of its own. A browser would call a second file "name (1)", and leave the first to be read.
  let hash = 0x811c9dc5;
  for (const character of data.id + JSON.stringify(state.edits)) hash = Math.imul(hash ^ character.codePointAt(0), 0x01000193);
  const tag = (hash >>> 0).toString(16).padStart(8, "0");
  return isAudit ? `issues-${tag}.csv` : `labels-${tag}.jsonl`;
}

function corrections() {
  const dropped = new Set(cards.filter(card => editOf(card) === DROP).map(card => card.picture));
  const written = new Set();
  const rows = data.rows.map(row => {
    const card = cards[row.card];
    if (!card) return dropped.has(row.digest) ? { ...row, action: "" } : row;  // an earlier correction gives way
    if (editOf(card) === DROP) return { ...row, action: "drop" };
    if (!textsOf(card) || isKept(card) || written.has(card)) return row;
    written.add(card);
    const [suggestion] = textsOf(card), isNew = card.takes === "class" && !data.classes.includes(suggestion);
    return { ...row, suggestion, action: "relabel", kind: isNew ? data.new_class : row.kind };
  });
  const cell = value => {
    const text = typeof value === "string" && /^'*[=+\-@\t\r]/.test(value) ? `'${value}` : String(value ?? "");  // as `as_text`
    return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  const lines = [data.columns, ...rows.map(row => data.columns.map(name => cell(row[name])))];
  return lines.map(cells => cells.join(",") + "\r\n").join("");
}

function labels() {
  // JSON Lines in ASCII: no separator, formula or encoding can change a name.
  const row = card => {
    const texts = textsOf(card) ?? [], flags = data.label_keys.length > 1;
    const own = data.label_keys.map(key => [key, flags ? texts.map(folded).includes(folded(key)) : texts]);
    return { [data.image_key]: card.picture, ...(texts.length ? Object.fromEntries(own) : data.dropped) };
  };
  const ascii = character => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0");
  const decided = cards.filter(editOf).sort((a, b) => !textsOf(a) - !textsOf(b));  // the first rows show the layout
  return decided.map(card => JSON.stringify(row(card)).replace(/[^ -~]/g, ascii) + "\n").join("");
}

function command() {
  const path = `${state.folder.trim().replace(/[\\/]+$/, "") || "."}/${state.saved || fileName()}`;
  const item = text => /[,[\]{}()'"]/.test(text) ? (text.includes("'") ? `"${text}"` : `'${text}'`) : text;  // as `as_typed`
  const word = text => /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`;
  const places = data.places.length ? `[${[...data.places, path].map(item).join(",")}]` : path;
  return [...data.command, `${data.key}=${places}`].map(word).join(" ");
}

// Drawing

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function isWanted(card) {
  const [kind, name, status, words] = ["#kind", "#class", "#state", "#search"].map(id => $(id).value);
  const texts = textsOf(card) ?? (card.label ? [card.label] : card.suggested);
  const statuses = { "": true, open: !editOf(card), done: editOf(card), dropped: editOf(card) === DROP };
  const isFound = () => [$(".said", card.element).textContent, ...texts].join(" ").toLowerCase().includes(words.toLowerCase());
  return (!kind || card.kinds.includes(kind)) && (!name || texts.includes(name)) && statuses[status] && (!words || isFound());
}

const shown = () => inOrder.filter(card => !card.element.hidden && (!card.is_folded || $("#folded").open));
const undecided = () => shown().filter(card => !editOf(card) && adviceFor(card));

function outcome(card) {
  if (editOf(card) === DROP) return "✗ dropped";
  return isKept(card) ? "✓ kept" : textsOf(card) ? `✓ ${textsOf(card).join(", ")}` : "";
}

function draw() {
  const name = $("#class").value;
  $("#class").replaceChildren(new Option("All classes", ""), ...classes().map(each => new Option(each, each, false, each === name)));
  $("#class").hidden = !data.classes.length;
  for (const card of cards) {
    if (card.element.hidden === Boolean(isWanted(card))) card.element.hidden = !card.element.hidden;
    if (card.drawn === (card.drawn = outcome(card))) continue;
    $("output", card.element).textContent = card.drawn;
    card.element.classList.toggle("done", Boolean(textsOf(card)));
    card.element.classList.toggle("dropped", editOf(card) === DROP);
  }
  const listed = cards.filter(card => !card.is_folded || editOf(card) || $("#folded").open);
  const done = cards.filter(editOf).length, isSaved = state.saved === fileName(), rest = undecided().length;
  $("#progress").textContent = `${done} of ${listed.length} done${!done ? "" : isSaved ? ", saved" : ", not saved"}`;
  $("#empty").hidden = shown().length > 0;
  Object.assign($("[data-do=acceptShown]"), { textContent: `Accept the other ${rest}`, disabled: !rest });
  $("[data-do=save]").disabled = !(isAudit ? done : cards.some(textsOf));
  for (const button of document.querySelectorAll("#bar [data-do=undo], #view [data-do=undo]")) button.disabled = !state.history.length;
  $("#saved").textContent = isSaved ? `Your browser has downloaded ${state.saved}.`
    : state.saved ? `${state.saved} lacks your latest edits. Save again.` : "Save first. Your browser then downloads one file.";
  $("#saved").className = isSaved ? "" : "wrong";
  $("#command").textContent = command();
  if (view.open) drawView();
}

function drawView() {
  $("#said").replaceChildren($(".said", current.element).cloneNode(true));
  $("output", view).textContent = outcome(current);
  view.classList.toggle("dropped", editOf(current) === DROP);
  $("[data-do=accept]", view).hidden = !adviceFor(current);
  $("[data-do=keep]", view).hidden = !current.label;
  $("[data-do=clear]", view).disabled = !editOf(current);
  $("#typing").hidden = !current.takes;
  $("#typed").placeholder = current.takes === "class" ? "Find a class, or name a new one" : "Write another caption";
  // A few classes keep their numbers. Of many, the likeliest come first.
  const all = current.takes === "class" ? classes() : [], typed = $("#typed").value.trim();
  const ordered = all.length > 9 ? [...new Set([...textsOf(current) ?? [], ...current.likeliest, ...all])].filter(each => all.includes(each)) : all;
  const found = ordered.filter(each => folded(each).includes(folded(typed))).slice(0, MOST_CHOICES);
  const chosen = textsOf(current) ?? (data.multi_label ? current.suggested : []);
  $("#choices").replaceChildren(...found.map((each, place) => {
    const button = element("button", each + " ", { type: "button", value: each, ariaPressed: chosen.includes(each) });
    button.dataset.do = "choose";
    if (place < 9 && !typed) button.append(element("kbd", place + 1));
    return button;
  }));
  const isNew = current.takes === "class" && typed && !all.some(each => folded(each) === folded(typed));
  $("#typing button").textContent = isNew ? "New class" : "Use";
  if (!view.contains(document.activeElement)) stage.focus();
}

function select(card) {
  if (!card) return;
  current?.element.classList.remove("current");
  (current = card).element.classList.add("current");
  card.element.scrollIntoView({ block: "nearest" });
  if (!view.open) return $(".thumbnail", card.element).focus({ preventScroll: true });
  const neighbours = $("#neighbours").content.children;
  $("#nearest").replaceChildren(...card.nearest.map(number => neighbours[number].cloneNode(true)));
  $("#side h3").hidden = !card.nearest.length;
  $("#typed").value = "";
  show($("img", card.element));
  stage.focus();
  drawView();
}

function show(image) {
  stage.classList.remove("zoomed");
  Object.assign($("img", stage), { src: image.src, alt: image.alt });
}

// Events

function move(by) {
  const all = shown(), place = inOrder.indexOf(current);
  const beyond = all.filter(card => Math.sign(inOrder.indexOf(card) - place) === Math.sign(by));
  select(by > 0 ? beyond[by - 1] : beyond.at(by));
}

const columns = () => view.open ? 1 : getComputedStyle(current.element.parentElement).gridTemplateColumns.split(" ").length;

const actions = {
  accept: () => decideAndGoOn(data.multi_label && textsOf(current) || adviceFor(current)),
  acceptShown: () => decide(undecided().map(card => [card, adviceFor(card)])),
  keep: () => decideAndGoOn(current.label && [current.label]),
  drop: () => decideAndGoOn(DROP),
  clear: () => editOf(current) && decide([[current, undefined]]),
  choose: button => choose(button.value),
  previous: () => move(-1),
  next: () => move(1),
  up: () => move(-columns()),
  down: () => move(columns()),
  close: () => view.close(),
  copy: () => { getSelection().selectAllChildren($("#command")); document.execCommand("copy"); },
  type: () => { actions.view(); $("#typed").focus(); },
  view() {
    if (!view.open) view.showModal();
    select(current);
  },
  compare(button) {
    const isShown = button.ariaPressed === "true";
    for (const each of $("#nearest").children) each.ariaPressed = each === button && !isShown;
    show($("img", isShown ? current.element : button));
  },
  undo() {
    const before = Object.entries(state.history.pop() ?? {});
    for (const [number, edit] of before) state.edits[number] = edit ?? undefined;
    changed();
    select(cards[before[0]?.[0]]);
  },
  save() {
    if ($("[data-do=save]").disabled) return;
    const file = new Blob([isAudit ? corrections() : labels()], { type: "application/octet-stream" });
    element("a", "", { href: URL.createObjectURL(file), download: state.saved = fileName() }).click();
    view.close();
    changed();
    $("#next").open = true;
    scrollTo(0, 0);
  },
};

const KEYS = {
  a: "accept", k: "keep", d: "drop", x: "clear", c: "type", u: "undo", s: "save", Enter: "view",
  ArrowLeft: "previous", ArrowRight: "next", ArrowUp: "up", ArrowDown: "down",
};

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]"), card = cards[target.closest("[data-card]")?.dataset.card];
  if (card) select(card);
  // A click leaves the page where it is, so that the next one finds the card that the user aims at.
  const edit = card && { accept: adviceFor(card), keep: [card.label], drop: DROP }[button?.dataset.do];
  if (edit) decide([[card, edit]]);
  else if (button) actions[button.dataset.do](button);
});

addEventListener("keydown", event => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, hasModifier = event.ctrlKey || event.metaKey;
  const isTaken = event.target.matches(key === "Enter" ? "input, select, button, summary" : "input, select");
  if (isTaken || event.altKey || !current) return;
  const name = hasModifier ? { z: "undo", s: "save" }[key] : KEYS[key];
  const choice = view.open && !hasModifier && /^[1-9]$/.test(key) && $("#choices").children[key - 1];
  if (!name && !choice) return;
  event.preventDefault();
  // No key decides on a card that a filter hides.
  if (!view.open && !shown().includes(current) && !["undo", "save"].includes(name)) select(shown()[0]);
  else if (choice) choose(choice.value);
  else actions[name]();
});

$("#typing").addEventListener("submit", event => {
  event.preventDefault();
  const text = $("#typed").value.replace(/\s+/g, " ").trim();
  if (!folded(text)) return;
  $("#typed").value = "";
  stage.focus();
  choose(current.takes === "class" && classes().find(each => folded(each) === folded(text)) || text);
});

stage.tabIndex = 0;
stage.addEventListener("click", ({ clientX, clientY }) => {
  const { left, top } = stage.getBoundingClientRect();
  if (stage.classList.toggle("zoomed")) stage.scrollTo(2 * (clientX - left), 2 * (clientY - top));
});
view.addEventListener("close", () => $(".thumbnail", current.element).focus({ preventScroll: true }));
$("#typed").addEventListener("input", drawView);
$("#filters").addEventListener("input", draw);
$("#folded")?.addEventListener("toggle", draw);
$("#folder").addEventListener("input", ({ target }) => { state.folder = target.value; changed(); });
addEventListener("focusin", ({ target }) => {
  const card = cards[target.closest?.("[data-card]")?.dataset.card];
  current?.element.classList.toggle("current", !card);
  (current = card ?? current)?.element.classList.add("current");
});
addEventListener("storage", () => { load(); draw(); });  // the same page in another tab

load();
$("#folder").value = state.folder;
current?.element.classList.add("current");
draw();
