# Half the download and about twice as quick to tune. Untuned, it names less and invents more.
description: SmolVLM-256M, tuned with LoRA on Stanford paragraphs.
extends: smolvlm
start_from: HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3
