// Text from files, users and the model goes only into textContent and the canvas, never into markup.
const $ = (selector, root = document) => root.querySelector(selector);
const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

const PALETTE = ["#ffc400", "#ff6ee6", "#40c8ff", "#ff5c5c", "#28e65a", "#aa96ff"];
const SPATIAL = /<\|label\|>[^<]*|<\|[/\w]{1,16}\|>/g;
const REGION = /<region>[^<]*<\/region>/i;
const MOST_BYTES = 47 << 20; // what fits a request once it is in base64
const CANVAS_SIDE = 1200;

const canvas = $("#canvas");
const uploads = new Map(); // from a file's row in the list to its data URL
const labels = [];
const state = { scene: null, picture: null, objects: [], dragged: null, asking: null, previewing: null };

function colourOf(label) {
  if (!labels.includes(label)) labels.push(label);
  return PALETTE[labels.indexOf(label) % PALETTE.length];
}

function showError(message) {
  Object.assign($("#error"), { textContent: message, hidden: !message });
}

/** An event handler whose failure is shown on the page. */
const guarded = (action) => async (event) => {
  showError("");
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
};

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("#key").value}` };
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.status === 401) $("#key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function choose(chosen) {
  for (const sibling of chosen.parentElement.children) sibling.classList.toggle("chosen", sibling === chosen);
}

// Files

function describedFiles() {
  return [...uploads].map(([row, url]) => {
    const given = [...row.querySelectorAll("[name]")].filter((field) => field.value.trim());
    const fields = Object.fromEntries(given.map((field) => [field.name, field.value]));
    return { url, filename: $(".name", row).textContent, ...fields };
  });
}

const readAsUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });

async function addFiles(files) {
  for (const file of files) {
    if (file.size > MOST_BYTES) throw new Error(`${file.name} is over 47 MiB; \`eov scan\` takes larger scenes`);
    const row = fromTemplate("#upload");
    uploads.set(row, await readAsUrl(file));
    $(".name", row).textContent = file.name;
    $("button", row).onclick = guarded(() => (uploads.delete(row), row.remove(), refreshScene()));
    row.onchange = guarded(refreshScene);
    $("#uploads").append(row);
  }
  await refreshScene();
}

async function refreshScene() {
  state.asking?.abort();
  state.previewing?.abort();
  Object.assign(state, { scene: null, picture: null, objects: [], previewing: new AbortController() });
  $("#scene").hidden = true;
  $("#answers").replaceChildren();
  if (!uploads.size) return;
  const scene = await (await call("v1/preview", { files: describedFiles() }, state.previewing.signal)).json();
  state.scene = scene;
  $("#about").textContent = `${scene.modality}, ${scene.size.join(" × ")} pixels${scene.on_the_map ? ", on the map" : ""}`;
  const buttons = scene.panels.map((panel) => {
    const button = element("button", { onclick: () => showPanel(panel, button) });
    button.append(element("img", { src: panel.seen, alt: "" }), `${panel.name}, ${panel.seen_size.join(" × ")}`);
    return button;
  });
  $("#panels").replaceChildren(...buttons);
  await showPanel(scene.panels[scene.first_panel], buttons[scene.first_panel]);
}

// The canvas

async function showPanel(panel, button) {
  const picture = element("img", { src: panel.picture });
  await picture.decode();
  if (!state.scene?.panels.includes(panel)) return;
  const scale = CANVAS_SIDE / Math.max(picture.width, picture.height);
  Object.assign(canvas, { width: Math.ceil(picture.width * scale), height: Math.ceil(picture.height * scale) });
  state.picture = picture;
  $("#scene").hidden = false;
  choose(button);
  draw();
}

function draw() {
  if (!state.picture) return;
  const pen = canvas.getContext("2d");
  pen.imageSmoothingEnabled = state.picture.width > CANVAS_SIDE / 2;
  pen.drawImage(state.picture, 0, 0, canvas.width, canvas.height);
  Object.assign(pen, { lineWidth: 5, font: "26px system-ui", textBaseline: "top" });
  for (const shape of state.objects) drawShape(pen, shape, colourOf(shape.label));
  const typed = $("#question").value.match(REGION)?.[0].match(/[\d.]+/g)?.map(Number);
  const region = state.dragged ?? typed;
  if (region?.length !== 4) return;
  pen.setLineDash([14, 10]);
  drawShape(pen, { kind: "box", coordinates: region }, "white");
  pen.setLineDash([]);
}

function drawShape(pen, shape, colour) {
  const scales = [canvas.width / state.scene.size[0], canvas.height / state.scene.size[1]];
  const values = shape.coordinates.map((value, index) => value * scales[index % 2]);
  const [xs, ys] = [0, 1].map((axis) => values.filter((_, index) => index % 2 === axis));
  const [left, top, width, height] = [xs[0], ys[0], xs[1] - xs[0], ys[1] - ys[0]];
  pen.strokeStyle = pen.fillStyle = colour;
  pen.beginPath();
  if (shape.kind === "box") pen.rect(left, top, width, height);
  if (shape.kind === "point") pen.arc(left, top, 9, 0, 2 * Math.PI);
  if (shape.kind === "rotated_box") xs.forEach((x, index) => pen.lineTo(x, ys[index]));
  pen.closePath();
  pen.stroke();
  if (shape.mask) {
    const [across, down] = [width / shape.mask[0].length, height / shape.mask.length];
    shape.mask.forEach((cells, row) => {
      for (const run of cells.matchAll(/1+/g)) pen.rect(left + run.index * across, top + row * down, run[0].length * across, down);
    });
    pen.globalAlpha = 0.55;
    pen.fill();
    pen.globalAlpha = 1;
  }
  if (shape.label && state.objects.length <= 24) {
    const text = `${shape.label.slice(0, 40)} ${shape.score.toFixed(2)}`;
    const room = pen.measureText(text).width + 10;
    const [x, y] = [Math.min(...xs, canvas.width - room), Math.max(Math.min(...ys) - 34, 0)];
    pen.fillRect(x, y, room, 32);
    pen.fillStyle = "black";
    pen.fillText(text, x + 5, y + 4);
  }
}

function scenePoint(event) {
  const frame = canvas.getBoundingClientRect();
  const shares = [(event.clientX - frame.left) / frame.width, (event.clientY - frame.top) / frame.height];
  return shares.map((share, axis) => Math.round(Math.min(Math.max(share, 0), 1) * state.scene.size[axis]));
}

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  state.dragged = [...scenePoint(event), ...scenePoint(event)];
};
canvas.onpointermove = (event) => state.dragged && (state.dragged.splice(2, 2, ...scenePoint(event)), draw());
canvas.onpointerup = () => {
  const [x1, y1, x2, y2] = state.dragged ?? [];
  state.dragged = null;
  if (x1 !== x2 && y1 !== y2) {
    const box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    const [region, question] = [`<region>${box.join(", ")}</region>`, $("#question")];
    question.value = REGION.test(question.value) ? question.value.replace(REGION, region) : `What is in ${region}?`;
    question.focus();
  }
  draw();
};

// Questions

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the answer ended");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

async function ask(question) {
  state.asking?.abort();
  state.asking = new AbortController();
  const files = describedFiles().map((file) => ({ type: "image_url", image_url: file }));
  const messages = [{ role: "user", content: [...files, { type: "text", text: question }] }];
  const response = await call("v1/chat/completions", { messages, stream: true, geojson: true }, state.asking.signal);
  const card = fromTemplate("#answer");
  $("h2", card).textContent = question;
  $("#answers").prepend(card);
  let text = "";
  for await (const { delta, finish_reason: reason } of chunksOf(response)) {
    text += delta.content ?? "";
    $(".text", card).textContent = text.replace(SPATIAL, "").trim();
    $(".note", card).textContent = `answering… ${text.split("<|/shape|>").length - 1 || ""}`;
    if (reason) finish(card, delta, reason);
  }
}

function finish(card, { objects, geojson, looped }, reason) {
  for (const shape of objects) {
    const place = shape.coordinates.map(Math.round).join(", ");
    const line = element("li", { textContent: `${shape.label} ${shape.kind} (${place}), score ${shape.score.toFixed(2)}` });
    line.style.borderColor = colourOf(shape.label);
    $("ul", card).append(line);
  }
  $(".note", card).textContent = looped ? "The answer repeats itself." : reason === "length" ? "The answer was cut at its limit." : "";
  const href = URL.createObjectURL(new Blob([JSON.stringify(geojson)], { type: "application/geo+json" }));
  Object.assign($("a", card), { href, hidden: !objects.length });
  card.onclick = () => ((state.objects = objects), choose(card), draw());
  card.onclick();
}

async function showModel() {
  const [model] = (await (await call("v1/models")).json()).data;
  $("#model").textContent = model.id;
}

$("#form").onsubmit = guarded((event) => (event.preventDefault(), ask($("#question").value)));
$("#question").oninput = draw;
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#form").requestSubmit();
};
for (const example of $("#examples").children) {
  example.onclick = () => (($("#question").value = example.textContent), $("#form").requestSubmit());
}
$("#files").onchange = guarded(({ target }) => {
  const files = [...target.files];
  target.value = ""; // so that the same file can be chosen again
  return addFiles(files);
});
document.ondragover = (event) => event.preventDefault();
document.ondrop = guarded((event) => {
  event.preventDefault();
  return event.dataTransfer.files.length && addFiles([...event.dataTransfer.files]);
});
$("#key").onchange = guarded(() => showModel().then(refreshScene));
guarded(showModel)();
