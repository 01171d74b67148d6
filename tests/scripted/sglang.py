"""A scripted SGLang. See `tests.scripted.engine` for how to write its replies.

Its stream is cumulative, like the real one's, unless `incremental=True`. `context_length` is what a gateway
may use; like the real server, it reports a few more. `aborted` has the ids sent to `/abort_request`.
"""

import json

from aiohttp import web

from tests.scripted.engine import Fail, ScriptedEngine, alternatives, event, logprob, require

_SAMPLING_KEYS = {
    *("max_new_tokens", "min_new_tokens", "n", "stream_interval", "temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "sampling_seed", "logit_bias"),
    *("stop", "stop_regex", "stop_token_ids", "ignore_eos", "skip_special_tokens", "no_stop_trim"),
    *("json_schema", "regex", "ebnf", "structural_tag"),
}


class ScriptedSglang(ScriptedEngine):
    kind = "sglang"

    def __init__(self, vocabulary=None, *, incremental=False, **options):
        super().__init__(vocabulary, **options)
        self.incremental = incremental
        self.aborted = []

    def routes(self):
        return [
            ("GET", "/ready", self.health),
            ("GET", "/model_info", self._model_info),
            ("GET", "/server_info", self._server_info),
            ("POST", "/generate", self.generate),
            ("POST", "/abort_request", self._abort),
            ("POST", "/tokenize", self._tokenize),
        ]

    def parse(self, request):
        body = request.json
        request.prompt = body["input_ids"]
        request.sampling = sampling = body.get("sampling_params", {})
        require(body.get("stream") is True, "only streaming is scripted")
        require(set(sampling) <= _SAMPLING_KEYS, f"unknown field {set(sampling) - _SAMPLING_KEYS}")
        require(isinstance(sampling.get("json_schema", ""), str), "json_schema must be a string")
        request.max_tokens = sampling.get("max_new_tokens", 128)
        request.stop_ids = sampling.get("stop_token_ids") or []
        request.schema = json.loads(sampling.get("json_schema", "null"))
        request.logprobs = body.get("top_logprobs_num", 0) if body.get("return_logprob") else None
        request.images = body.get("image_data", [])
        # From here on, the real server has already sent its 200.
        self.check_ids(request.prompt, Fail)
        require(self.vision or not request.images, "the model takes no images", Fail)
        require(sampling.get("top_k", -1) != 0, "top_k must be -1 (disable) or at least 1, got 0.", Fail)
        require(0 < sampling.get("top_p", 1) <= 1, "top_p must be in (0, 1].", Fail)
        require(0 < sampling.get("repetition_penalty", 1) <= 2, "repetition_penalty must be in (0, 2].", Fail)
        self._check_length(request.prompt_tokens, request.max_tokens or 0)

    def events(self, request, ids):
        shown = ids if self.incremental else request.output
        reason = request.finish and {"type": request.finish}
        if request.finish == "stop":
            reason["matched"] = ids[-1]
        return self._event(request, shown, reason) + (b"data: [DONE]\n\n" if reason else b"")

    def failure(self, request, fail):
        if fail.status == 400 and not request.output:
            return super().failure(request, fail)
        reason = {"type": "abort", "message": fail.message, "status_code": fail.status}
        shown = request.output[-1:] if self.incremental else request.output
        return self._event(request, shown, reason) + b"data: [DONE]\n\n"

    def echo(self, body, answer, prompt):
        if body.get("return_prompt_token_ids"):
            answer["choices"][0]["prompt_token_ids"] = prompt

    def _event(self, request, ids, reason):
        meta = {
            "id": request.json.get("rid"),
            "finish_reason": reason,
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": len(request.output),
            "cached_tokens": request.cached,
        }
        if request.logprobs is not None:
            meta["output_token_logprobs"] = [[logprob(id), id, None] for id in ids]
        if request.logprobs:
            tops = [alternatives(id, request.logprobs) for id in ids]
            meta["output_top_logprobs"] = [[[value, id, None] for id, value in top] for top in tops]
        return event({"text": self.text(ids), "output_ids": ids, "meta_info": meta})

    def _check_length(self, prompt, new):
        longest, total = self.context_length - 1, self.context_length + 5
        sentence = "This model's maximum context length is {} tokens on this server."
        message = f"Input length ({prompt} tokens) exceeds the maximum allowed length ({longest} tokens)."
        require(prompt <= longest, f"{message} {sentence.format(longest)}", Fail)
        message = (
            f"Requested token count exceeds the model's maximum context length. {sentence.format(total)}"
        )
        require(prompt + new <= total, f"{message} You requested a total of {prompt + new} tokens", Fail)

    async def _model_info(self, http):
        names = {"model_path": f"/models/{self.model}", "served_model_name": self.model}
        return web.json_response(names | {"has_image_understanding": self.vision})

    async def _server_info(self, http):
        limits = {"max_req_input_len": self.context_length - 1, "max_req_len": self.context_length + 5}
        return web.json_response(
            limits | {"context_length": None, "incremental_streaming_output": self.incremental}
        )

    async def _abort(self, http):
        self.aborted.append((await http.json())["rid"])
        return web.Response()

    async def _tokenize(self, http):
        return self.tokens((await http.json())["prompt"])
