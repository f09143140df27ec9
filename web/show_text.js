// Shows a node's text result in the node. It goes into a text box's value, so it is never read as markup.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { errorPlot } from "./error_plot.js";

// The least size at which each node's text is readable.
const SIZES = { ThymeReport: [600, 800], ThymeCompare: [600, 860], ThymeSaveCheckpoint: [600, 240] };
const WIDGET = "thyme_text";
const OLD = "Old result: the last run failed or was cancelled before it came here.\n\n";

// Texts are remembered, not nodes, as a workflow's nodes are made anew when its tab is opened again.
const outdated = new Set();
let awaited = new Map(); // by node, the texts that the running prompt has yet to replace

function previewOf(file) {
  const image = document.createElement("img");
  image.src = api.apiURL(`/view?${new URLSearchParams(file)}`);
  image.alt = "The model's latent on the left, and the baseline's on the right";
  image.className = "thyme-preview";
  image.style.cssText = "flex: none; max-height: 45%; object-fit: contain";
  return image;
}

function show(node, output) {
  const widget = node?.widgets?.find(({ name }) => name === WIDGET);
  if (!widget || !output?.text) return;
  const [button, box] = ["button", "textarea"].map((tag) => widget.element.querySelector(tag));
  const text = output.text.join("\n\n");
  node.thymeOutput = output;
  box.value = outdated.has(text) ? OLD + text : text;
  button.disabled = false;
  const pictures = [...(output.thyme_previews ?? []).map(previewOf), ...(output.thyme_errors ?? []).map(errorPlot)];
  widget.element.replaceChildren(button, ...pictures, box);
}

function copyButton(box) {
  const button = document.createElement("button");
  button.textContent = "Copy";
  button.disabled = true;
  button.style.cssText = "flex: none; align-self: flex-end";
  // navigator.clipboard exists only on localhost and HTTPS, and ComfyUI is often served over a home network.
  button.onclick = () => {
    box.select();
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

function allGraphs() {
  return [app.rootGraph, ...app.rootGraph.subgraphs.values()];
}

// Inside a subgraph, an output's key is that subgraph's id and then the node's.
function nodeOf(key) {
  const [id, subgraph] = key.split(":").reverse();
  return (subgraph ? app.rootGraph.subgraphs.get(subgraph) : app.rootGraph)?.getNodeById(id);
}

function markUnreplaced() {
  for (const [node, text] of awaited) {
    outdated.add(text);
    show(node, node.thymeOutput);
  }
}

app.registerExtension({
  name: "Thyme.ShowText",

  setup() {
    api.addEventListener("execution_start", () => {
      const shown = allGraphs().flatMap(({ nodes }) => nodes.filter((node) => node.thymeOutput));
      awaited = new Map(shown.map((node) => [node, node.thymeOutput.text.join("\n\n")]));
    });
    api.addEventListener("execution_error", markUnreplaced);
    api.addEventListener("execution_interrupted", markUnreplaced);
  },

  nodeCreated(node) {
    const size = SIZES[node.comfyClass];
    if (!size) return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input";
    box.readOnly = true;
    box.placeholder = "Run the workflow to see the result.";
    box.style.cssText = "font: 12px/1.25 monospace; flex: 1; min-height: 0; position: static";
    const column = document.createElement("div");
    column.style.cssText = "display: flex; flex-direction: column; gap: 4px";
    column.append(copyButton(box), box);
    // The text is a result: it belongs neither in the prompt nor in the saved workflow.
    node.addDOMWidget(WIDGET, WIDGET, column, { serialize: false }).serialize = false;
    node.setSize(size);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      awaited.delete(this);
      outdated.delete(output?.text?.join("\n\n"));
      show(this, output);
    };
  },

  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) show(nodeOf(key), output);
  },
});
