// Shows a node's text result in the node. It goes into a text box's value, so it is never read as markup.
import { app } from "../../scripts/app.js";
import { errorPlot } from "./error_plot.js";

// The least size at which each node's text is readable.
const SIZES = { ThymeReport: [480, 520], ThymeSaveCheckpoint: [400, 190] };
const WIDGET = "thyme_text";

function show(node, output) {
  const widget = node?.widgets?.find(({ name }) => name === WIDGET);
  if (!widget || !output?.text) return;
  const box = widget.element.querySelector("textarea");
  box.value = output.text.join("\n\n");
  widget.element.replaceChildren(...(output.thyme_errors ?? []).map(errorPlot), box);
}

app.registerExtension({
  name: "Thyme.ShowText",

  nodeCreated(node) {
    const size = SIZES[node.comfyClass];
    if (!size) return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input";
    box.readOnly = true;
    box.placeholder = "Run the workflow to see the result.";
    box.style.cssText = "font-family: monospace; flex: 1; min-height: 0; position: static";
    const column = document.createElement("div");
    column.style.cssText = "display: flex; flex-direction: column; gap: 4px";
    column.append(box);
    // The text is a result: it belongs neither in the prompt nor in the saved workflow.
    node.addDOMWidget(WIDGET, WIDGET, column, { serialize: false }).serialize = false;
    node.setSize(size);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      show(this, output);
    };
  },

  // A workflow's nodes are made anew when its tab is opened again.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) show(app.graph.getNodeById(id), output);
  },
});
