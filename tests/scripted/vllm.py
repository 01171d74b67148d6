"""A scripted vLLM. See `tests.scripted.engine` for how to write its replies.

It is a stock server, but for reporting cached tokens, unless `scale_out=True` turns the token route on. With
`speculative=True` it refuses any logit bias.
"""

from aiohttp import web

from tests.scripted.engine import Fail, Refuse, ScriptedEngine, alternatives, event, logprob, require

_TOKEN_ROUTE = "/inference/v1/generate"


class ScriptedVllm(ScriptedEngine):
    kind = "vllm"

    def __init__(self, vocabulary=None, *, scale_out=False, speculative=False, **options):
        super().__init__(vocabulary, **options)
        self.scale_out, self.speculative = scale_out, speculative

    def routes(self):
        return [
            ("GET", "/v1/models", self._models),
            ("POST", "/v1/completions", self.generate),
            ("POST", "/tokenize", self._tokenize),
            ("POST", _TOKEN_ROUTE, self._generate_by_tokens),
        ]

    def parse(self, request):
        body, by_tokens = request.json, request.path == _TOKEN_ROUTE
        if body.get("model", self.model) != self.model:
            raise Refuse(404, f"The model `{body['model']}` does not exist.")
        request.prompt = body["token_ids" if by_tokens else "prompt"]
        request.sampling = sampling = body["sampling_params"] if by_tokens else body
        request.max_tokens = sampling.get("max_tokens", None if by_tokens else 16)
        request.stop_ids = sampling.get("stop_token_ids", [])
        request.schema = sampling.get("structured_outputs", {}).get("json")
        request.logprobs = sampling.get("logprobs")
        request.images = [part["url"] for part in body.get("content_parts", [])] if by_tokens else []
        require(body.get("stream") is True, "only streaming is scripted")
        require(0 < sampling.get("top_p", 1) <= 1, "top_p must be in (0, 1].")
        require(sampling.get("top_k", 0) >= -1, "top_k must be 0 (disable), or at least 1.")
        require(self.vision or not request.images, f"{self.model} is not a multimodal model")
        late = Fail if by_tokens else Refuse
        self.check_ids(request.prompt, late)
        unsupported = "The min_p and logit_bias sampling parameters are not yet supported"
        biased = sampling.get("logit_bias") or sampling.get("min_p")
        require(not (self.speculative and biased), f"{unsupported} with speculative decoding.", Fail)
        tokens, limit = request.prompt_tokens, self.context_length
        if by_tokens:
            message = (
                f"The decoder prompt (length {tokens}) is longer than the maximum model length of {limit}."
            )
        else:
            message = f"This model's maximum context length is {limit} tokens. Your prompt contains {tokens}."
        require(tokens < limit, message, late)

    def events(self, request, ids):
        body, options = request.json, request.json.get("stream_options", {})
        choice = {"index": 0, "logprobs": self._logprobs(request, ids), "finish_reason": request.finish}
        if request.path == _TOKEN_ROUTE:
            choice["token_ids"] = ids
        else:
            shown, first = body.get("return_token_ids"), len(request.output) == len(ids)
            choice["text"] = self.text(ids)
            choice["prompt_token_ids"] = request.prompt if shown and first else None
            choice["token_ids"] = ids if shown else None
        usage = {"prompt_tokens": request.prompt_tokens, "completion_tokens": len(request.output)}
        data = event({"choices": [choice], "usage": usage if options.get("continuous_usage_stats") else None})
        if request.finish and options.get("include_usage"):
            usage["prompt_tokens_details"] = {"cached_tokens": request.cached}
            data += event({"choices": [], "usage": usage})
        return data + (b"data: [DONE]\n\n" if request.finish else b"")

    def echo(self, body, answer, prompt):
        if body.get("return_token_ids"):
            answer["prompt_token_ids"] = prompt

    def _logprobs(self, request, ids):
        if request.logprobs is None:
            return None
        tops = [alternatives(id, max(request.logprobs, 1)) for id in ids]
        if request.path == _TOKEN_ROUTE:
            rows = [[{"token_id": id, "logprob": value} for id, value in top] for top in tops]
            return {"content": [row[0] | {"top_logprobs": row} for row in rows]}
        by_id = request.json.get("return_tokens_as_token_ids")
        rows = [{f"token_id:{id}" if by_id else self.text([id]): value for id, value in top} for top in tops]
        return {"token_logprobs": [logprob(id) for id in ids], "top_logprobs": rows}

    async def _generate_by_tokens(self, http):
        if not self.scale_out:
            raise Refuse(403, "Scale-out endpoints are disabled.")
        require(isinstance((await http.json()).get("token_ids"), list), "1 validation error")
        return await self.generate(http)

    async def _models(self, http):
        model = {"id": self.model, "owned_by": "vllm", "max_model_len": self.context_length}
        return web.json_response({"object": "list", "data": [model]})

    async def _tokenize(self, http):
        body = await http.json()
        if "messages" not in body:
            return self.tokens(body["prompt"])
        require(self.vision, f"{self.model} is not a multimodal model")  # only an image is ever asked about
        return web.json_response({"tokens": [0]})
