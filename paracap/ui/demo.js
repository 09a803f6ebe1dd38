// What the demo page shows. An answer from the server is shown only if it is for the present turn.
window.demo = (() => {
  const SKIP = { __type__: "update" };
  const QUEUED_AFTER_MS = 1000;
  let turn = 0, word = null, path = null, queuedTimer = null, uploadCount = 0, appliedDefaults = null;

  const words = list => ({ __type__: "update", choices: list.map((text, at) => [text, at]), value: null });

  function say(message, kind = "") {
    Object.assign(document.getElementById("status"), { textContent: message, className: kind });
  }

  function show(id, picture) {
    const image = document.querySelector(`#${id} img`);
    image.hidden = !picture;
    if (picture) image.src = picture;
    else image.removeAttribute("src");
  }

  // Gradio goes by a file's suffix, and the server by its content: a file of unknown type is sent to it.
  // A file of another type would make Gradio remove the current photo without a message.
  function checkFile(event) {
    const [file] = event.dataTransfer?.files ?? event.target.files ?? [];
    if (!file || !event.target.closest?.("#left") || file.type.startsWith("image/")) return;
    if (["", "application/octet-stream"].includes(file.type)) {
      Object.defineProperty(file, "type", { value: "image/unknown" });
    } else {
      event.preventDefault();
      event.stopPropagation();
      say(`${file.name} is not a photo.`, "problem");
    }
  }
  document.addEventListener("drop", checkFile, true);
  document.addEventListener("change", checkFile, true);
  document.addEventListener("click", event => event.target.removeAttribute?.("accept"), true);

  // Gradio shows whichever upload completes last, and has no hook for it. A superseded one never resolves.
  const nativeFetch = window.fetch.bind(window);
  window.fetch = async (url, options) => {
    if (!/\/gradio_api\/upload(\?|$)/.test(url)) return nativeFetch(url, options);
    const uploadIndex = ++uploadCount;
    const response = await nativeFetch(url, options);
    return uploadIndex === uploadCount ? response : new Promise(() => {});
  };

  return {
    begin(photo, pressed) {
      if (photo?.path !== path) show("preview", null);
      show("heatmap", null);
      path = photo?.path;
      clearTimeout(queuedTimer);
      if (photo) {
        say("Describing\u2026", "busy");
        queuedTimer = setTimeout(say, QUEUED_AFTER_MS, "Waiting: the model is busy\u2026", "busy");
      } else say(pressed ? "Add a photo first." : "", "problem");
      return [++turn, "", words([])];
    },
    // Move each control that is still at its default to the default for the new style and prompt.
    applyDefaults(defaultsByStyle, [style, prompt, ...values]) {
      const previous = appliedDefaults ?? defaultsByStyle[""][0];
      appliedDefaults = defaultsByStyle[style][prompt?.trim() ? 1 : 0];
      return appliedDefaults.map((value, index) => (values[index] === previous[index] ? value : SKIP));
    },
    choose(...inputs) {
      word = inputs.at(-1);
      return inputs;
    },
    showPreview(answer) {
      if (answer?.turn === turn) show("preview", answer.picture);
    },
    showText(answer) {
      if (answer?.turn !== turn) return [SKIP, SKIP];
      clearTimeout(queuedTimer);
      if (answer.problem || answer.words) say(answer.problem ?? "", "problem");
      else if (!answer.text) say("Describing\u2026", "busy");
      return [answer.text, answer.words ? words(answer.words) : SKIP];
    },
    showMap(answer) {
      if (answer?.turn === turn && answer.word === word) show("heatmap", answer.picture);
    },
  };
})();
