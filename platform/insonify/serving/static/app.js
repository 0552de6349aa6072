const getElement = (id) => document.getElementById(id);

// Inputs whose values apply to one file and one model. Each ID but pixel_width is a query option.
const FILE_FIELDS = [
  "variable", "scale", "pixel", "pixel_width", "reference",
  "frequency_unit", "attenuation_unit", "path_length", "loss_sign", "allow_atypical",
];
const NETWORK_ERROR = "No response: the service has stopped, or the file changed after it was chosen.";

let models = [];
let limits = {};
let selectedFile = null; // { blob, name }
let exampleCount = 0;
let abortController = new AbortController();
const editedFields = new Set(); // since the last request for a posterior

async function sendRequest(path, options = {}) {
  const token = getElement("token").value.trim();
  const headers = { ...options.headers };
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(`v1/models${path}`, { ...options, headers });
  if (response.ok) return response;
  getElement("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(token ? "That token is wrong." : "");
  const { detail } = await response.json().catch(() => ({}));
  if (detail) throw new Error(replaceFlagsWithLabels(detail));
  throw new Error(`The service is busy or restarting (HTTP ${response.status}).`);
}

// The service's messages name command-line flags; this page has a labeled input for each.
function replaceFlagsWithLabels(message) {
  return message.replace(/ \(--[a-z-]+\)/g, "").replace(/--([a-z-]+)/g, (flag, name) => {
    const id = name.replaceAll("-", "_");
    if (!FILE_FIELDS.includes(id)) return flag;
    const [label] = getElement(id).parentElement.textContent.trim().split(/[,\n]/);
    return label ? `“${label}”` : name;
  });
}

// Starting an action aborts the previous one, whose response would no longer match the form.
async function runAction(statusText, action) {
  abortController.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  setOptionalText("error", "");
  getElement("result").hidden = true;
  getElement("status").textContent = statusText;
  try {
    await action(signal);
  } catch (error) {
    if (signal.aborted) return;
    setOptionalText("error", error instanceof TypeError ? NETWORK_ERROR : error.message);
  }
  if (!signal.aborted) getElement("status").textContent = "";
}

// An element with no text is hidden.
function setOptionalText(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

function getModelPath(endpoint) {
  return `/${encodeURIComponent(getElement("model").value)}/${endpoint}`;
}

function formatQuantity({ name, unit, shape, is_complex, channels }) {
  const label = channels.length ? channels.join(", ") : name;
  const unitText = unit ? ` in ${unit}` : "";
  const typeText = is_complex ? "complex, " : "";
  return `${label}${unitText} (${typeText}${shape.join(" × ")})`;
}

function showSelectedModel() {
  const { x, y, missing, sampler, takes_tables } = models[getElement("model").selectedIndex];
  const missingText = missing ? ` Up to ${Math.round(100 * missing)}% may be NaN.` : "";
  getElement("model-description").textContent = takes_tables
    ? `Takes a table of frequency and loss, and gives ${formatQuantity(x)}.`
    : `Takes ${formatQuantity(y)} and gives ${formatQuantity(x)}.${missingText}`;
  getElement("table-options").hidden = !takes_tables;
  getElement("sampler").parentElement.hidden = sampler === "ensemble";
  const unitText = y.length_unit ? `, ${y.length_unit}` : "";
  const isImage = y.extent?.length === 4;
  const pixelLabel = isImage ? "Pixel size or height" : "Pixel size";
  setFieldLabel("pixel", y.extent ? pixelLabel + unitText : "");
  setFieldLabel("pixel_width", isImage ? `Pixel width${unitText}` : "");
  setFieldLabel("reference", x.log_of ? `Reference ${x.log_of.join(", ")}` : "");
}

// A field with no label does not apply to the model, and is hidden.
function setFieldLabel(id, label) {
  getElement(id).parentElement.hidden = !label;
  getElement(id).previousElementSibling.textContent = label;
}

function clearFields(ids) {
  for (const id of ids) {
    const input = getElement(id);
    if (input.type === "checkbox") input.checked = false;
    else input.value = "";
    editedFields.delete(id);
  }
}

function readField(id) {
  const input = getElement(id);
  return input.closest("[hidden]") ? "" : input.value.trim();
}

// After a semicolon is added, the service parses commas as decimal: "7,5;" is 7.5, not 7 by 5.
function readPixelSize() {
  const size = readField("pixel");
  const width = readField("pixel_width");
  if (width && !size) throw new Error("Give the pixel height too.");
  const hasDecimalComma = size.includes(",") && !size.includes(".");
  return width || hasDecimalComma ? `${size};${width}` : size;
}

function buildQuery() {
  const query = new URLSearchParams({ allow_atypical: getElement("allow_atypical").checked });
  for (const id of ["n", "sampler", "seed", ...FILE_FIELDS]) {
    if (id === "allow_atypical" || id === "pixel_width") continue;
    const value = id === "pixel" ? readPixelSize() : readField(id);
    if (value) query.set(id, value);
  }
  return query;
}

async function loadModels(signal) {
  const response = await sendRequest("", { signal });
  ({ models, limits } = await response.json());
  getElement("model").replaceChildren(...models.map(({ name }) => new Option(name, name)));
  getElement("login").hidden = true;
  getElement("request-form").hidden = false;
  showSelectedModel();
}

function selectFile(blob, name) {
  selectedFile = { blob, name };
  // Clear the values that were sent with the previous file, and keep those entered since.
  clearFields(FILE_FIELDS.filter((id) => !editedFields.has(id)));
  abortController.abort();
  getElement("result").hidden = true;
  getElement("status").textContent = "";
  getElement("file-name").textContent = name;
  getElement("sample").disabled = false;
  getElement("request-form").requestSubmit();
}

async function loadExample(signal) {
  const path = `${getModelPath("example")}?number=${exampleCount}`;
  const response = await sendRequest(path, { signal });
  // An example needs no preprocessing; the reference applies only to the result.
  clearFields(FILE_FIELDS.filter((id) => id !== "reference"));
  const blob = await response.blob();
  exampleCount += 1;
  selectFile(blob, `example-${exampleCount}.npz`);
}

async function samplePosterior(signal) {
  const { blob, name } = selectedFile;
  editedFields.clear();
  if (blob.size > limits.max_body_bytes) {
    throw new Error(`${name} is over the limit of ${limits.max_body_bytes.toLocaleString()} bytes.`);
  }
  const query = buildQuery();
  const response = await sendRequest(`${getModelPath("posterior")}?${query}`, {
    method: "POST",
    body: blob,
    headers: { "Content-Type": "application/octet-stream", Accept: "multipart/form-data" },
    signal,
  });
  showResult(await response.formData(), name, query);
}

function formatOption([name, value]) {
  if (name === "pixel" && Array.isArray(value)) return `pixel height ${value[0]}, pixel width ${value[1]}`;
  return `${name.replace("_", " ")} ${value}`;
}

function formatSummary({ model, sampler, seed, typicality, options }, fileName, query) {
  const batchText = Array.isArray(typicality) ? ` of each of ${typicality.length}` : "";
  // The query has the exact digits of a seed that is too large for a JavaScript number.
  const samplerText = `${sampler.toUpperCase()}, seed ${query.get("seed") ?? seed}`;
  const appliedOptions = Object.entries(options).map(formatOption);
  if (query.get("allow_atypical") === "true") appliedOptions.push("atypical input allowed");
  return (
    `${fileName}: ${query.get("n")} samples${batchText} from ${model} by ${samplerText}. ` +
    `Options: ${appliedOptions.join(", ") || "none"}.`
  );
}

function formatTypicality(typicality) {
  const label = Array.isArray(typicality) ? "Lowest typicality" : "Typicality";
  const minimum = Math.min(...[typicality].flat()).toPrecision(2);
  return `${label} ${minimum}: the share of true measurements that are at least as strange.`;
}

function setDownloadLink(id, blob, fileName) {
  const link = getElement(id);
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(blob);
  link.download = fileName;
}

function showResult(formData, fileName, query) {
  const metadata = JSON.parse(formData.get("about"));
  const stem = `${fileName.replace(/\.\w+$/, "")}-posterior`;
  setDownloadLink("download-file", formData.get("file"), `${stem}.npz`);
  setDownloadLink("download-figure", formData.get("picture"), `${stem}.png`);
  const figureUrl = getElement("download-figure").href;
  getElement("figure").src = figureUrl;
  getElement("enlarge").href = figureUrl;
  getElement("summary").textContent = formatSummary(metadata, fileName, query);
  getElement("typicality").textContent = formatTypicality(metadata.typicality);
  setOptionalText("note", metadata.note);
  setOptionalText("derived-outputs", metadata.finding);
  setOptionalText("warning", metadata.warning);
  getElement("result").hidden = false;
}

function addSubmitListener(formId, statusText, action) {
  getElement(formId).addEventListener("submit", (event) => {
    event.preventDefault();
    runAction(statusText, action);
  });
}

addSubmitListener("login", "Signing in…", loadModels);
addSubmitListener("request-form", "Sampling…", samplePosterior);
getElement("model").addEventListener("change", () => {
  clearFields(FILE_FIELDS);
  runAction("", showSelectedModel);
});
for (const id of FILE_FIELDS) {
  const eventType = getElement(id).tagName === "SELECT" ? "change" : "input";
  getElement(id).addEventListener(eventType, () => editedFields.add(id));
}
getElement("example").addEventListener("click", () => runAction("Fetching an example…", loadExample));
getElement("browse").addEventListener("click", () => getElement("file").click());
getElement("file").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  if (file) selectFile(file, file.name);
  // Otherwise selecting the same file again would fire no event.
  target.value = "";
});
for (const eventType of ["dragover", "dragleave", "drop"]) {
  addEventListener(eventType, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", eventType === "dragover");
    if (eventType !== "drop") return;
    const [file] = event.dataTransfer.files;
    if (file && models.length) selectFile(file, file.name);
  });
}
runAction("Loading…", loadModels);
