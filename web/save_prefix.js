// Expands %date:yyyy-MM-dd% and %KSampler.seed% in Save's prefix. The frontend does so only for a list of its own nodes.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "Thyme.SavePrefix",

  nodeCreated(node) {
    if (node.comfyClass !== "ThymeSaveCheckpoint") return;
    const prefix = node.widgets.find(({ name }) => name === "filename_prefix");
    prefix.serializeValue = () => window.comfyAPI.utils.applyTextReplacements(app, prefix.value);
  },
});
