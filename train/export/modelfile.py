"""An Ollama Modelfile. Ollama takes Go templates, so the chat template is rewritten from what it renders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from retort.example import Example
from retort.tokenization.encoder import Encoder
from retort.tokenization.rendering import TemplateMismatch

_SLOT = "Zq7slot"
_ESCAPES = {'"': r"\x22", "\\": r"\\", "\n": r"\n"}
USUAL_CONTEXT = 4096


@dataclass(frozen=True)
class Layout:
    """The text that a chat template puts around messages."""

    before_system: str | None  # None if it takes no system prompt
    after_system: str
    without_system: str
    before_answer: str
    after_answer: str
    before_new_answer: str

    @staticmethod
    def of(encoder: Encoder) -> "Layout":
        without_system, before_answer, after_answer, before_new_answer = _around(encoder, "user", "assistant", "user")
        try:
            before_system, after_system, _ = _around(encoder, "system", "user")
        except (TemplateMismatch, ValueError):
            return Layout(None, "", without_system, before_answer, after_answer, before_new_answer)
        return Layout(before_system, after_system, without_system, before_answer, after_answer, before_new_answer)

    def render(self, example: Example) -> str:
        """What the Go template gives."""
        system = "\n\n".join(m["content"] for m in example.prompt if m["role"] == "system")
        text = f"{self.before_system}{system}{self.after_system}" if system else self.without_system
        for turn, message in enumerate(example.prompt, 1):
            if message["role"] == "user":
                text += message["content"] + (
                    self.before_new_answer if turn == len(example.prompt) else self.before_answer
                )
            elif message["role"] == "assistant":
                text += message["content"] + self.after_answer
        return text


def modelfile(encoder: Encoder, gguf: str, rows: Sequence[Example], system: str, longest: int) -> str | None:
    """None unless it gives these rows' prompts exactly. `system` stands in where a request has no system prompt."""
    try:
        layout = Layout.of(encoder)
    except (TemplateMismatch, ValueError):
        return None
    # Templates trim messages and Ollama's can't, which is no reason to give up.
    trimmed = [Example(r.id, [m | {"content": m["content"].strip()} for m in r.messages], r.tools) for r in rows]
    if any(layout.render(row) != encoder.prompt_text(row) for row in trimmed):
        return None

    def opening(text: str) -> str:
        tokenizer = encoder.tokenizer
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id  # then so does Ollama
        return _literal(text.removeprefix(tokenizer.bos_token) if adds_bos else text)

    start = opening(layout.without_system)
    if layout.before_system is not None:
        start = opening(layout.before_system + system + layout.after_system) if system else start
        given = opening(layout.before_system) + "{{ .System }}" + _literal(layout.after_system)
        start = "{{ if .System }}" + given + "{{ else }}" + start + "{{ end }}"
    template = [
        start,
        "{{- range $i, $m := .Messages }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if eq (len (slice $.Messages $i)) 1 }}" + _literal(layout.before_new_answer),
        "{{- else }}" + _literal(layout.before_answer) + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}' + _literal(layout.after_answer),
        "{{- end }}{{ end }}",
    ]
    parameters = {"temperature": 0, "repeat_penalty": 1, "num_ctx": max(USUAL_CONTEXT, 2 * longest)}
    lines = [f"FROM ./{gguf}", 'TEMPLATE """' + "\n".join(template) + '"""']
    if system and fits_a_modelfile(system):  # newer releases may use the GGUF's template in place of this one
        lines.append(f'SYSTEM """{system}"""')
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters.items()), ""])


def fits_a_modelfile(text: str) -> bool:
    """Its quotes have no escapes: a line that ends in three closes them. Unprintable characters are dropped."""
    return not re.search(r'"""\s*[\r\n]', text) and re.sub(r"[\n\r\t]", "", text).isprintable()


def _around(encoder: Encoder, *roles: str) -> list[str]:
    messages = [{"role": role, "content": f"{_SLOT}{turn}"} for turn, role in enumerate([*roles, "assistant"])]
    text = encoder.prompt_text(Example("", messages))
    if re.findall(rf"{_SLOT}(\d)", text) != [str(turn) for turn in range(len(roles))]:
        raise ValueError("the template drops or reorders messages")
    return re.split(rf"{_SLOT}\d", text)


def _literal(text: str) -> str:
    """A Go string, with no quote that could end the Modelfile's own."""
    escaped = "".join(_ESCAPES.get(c) or (c if c.isprintable() else rf"\U{ord(c):08x}") for c in text)
    return '{{ "' + escaped + '" }}' if text else ""
