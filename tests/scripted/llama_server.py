"""A scripted llama-server. See `tests.scripted.engine` for how to write its replies.

It needs the vocabulary, and `eos`: like the real one it takes no stop ids. It also drops from its stream the
ids that end inside a character.
"""

import codecs

from aiohttp import web

from tests.scripted.engine import Refuse, ScriptedEngine, alternatives, event, logprob, require


class ScriptedLlamaServer(ScriptedEngine):
    kind = "llama-server"

    def routes(self):
        return [
            ("GET", "/props", self._props),
            ("POST", "/completion", self.generate),
            ("POST", "/tokenize", self._tokenize),
        ]

    def parse(self, request):
        request.sampling = body = request.json
        request.prompt = body["prompt"]
        request.max_tokens = body["n_predict"] if body.get("n_predict", -1) > 0 else None
        request.schema = body.get("json_schema")
        request.logprobs = body.get("n_probs") or None
        request.decoder, request.held = codecs.getincrementaldecoder("utf-8")("replace"), ""
        require(body.get("stream") is True, "only streaming is scripted")
        self.check_ids(request.prompt, Refuse)
        tokens, limit = request.prompt_tokens, self.context_length
        message = f"request ({tokens} tokens) exceeds the available context size ({limit} tokens)"
        require(tokens < limit, f"{message}, try increasing it")

    def opening(self, request):
        if not request.json.get("return_progress"):
            return b""
        progress = {"total": request.prompt_tokens, "cache": request.cached, "processed": request.cached}
        # The real one's count here is left over from the request before.
        return event(self._partial(request, "", [], 8) | {"prompt_progress": progress})

    def events(self, request, ids):
        data = b""
        for count, id in enumerate(ids, len(request.output) - len(ids) + 1):
            request.held += request.decoder.decode(
                b"" if id in self.vocabulary.spellings else self.vocabulary[id]
            )
            if not request.decoder.getstate()[0]:
                data += event(self._partial(request, request.held, [id], count))
                request.held = ""
        return data + (event(self._final(request)) if request.finish else b"")

    def failure(self, request, fail):
        return event(self.error(fail))

    def _partial(self, request, content, ids, count):
        partial = {"index": 0, "content": content, "tokens": ids, "stop": False, "tokens_predicted": count}
        if request.logprobs:
            partial["completion_probabilities"] = [self._candidates(id, request.logprobs) for id in ids]
        return partial | {"tokens_evaluated": request.prompt_tokens}

    def _candidates(self, id, count):
        top = [{"id": other, "logprob": value} for other, value in alternatives(id, count)]
        return {"id": id, "logprob": logprob(id), "top_logprobs": top}

    def _final(self, request):
        final = self._partial(request, "", [], len(request.output))
        final |= {"stop": True, "stop_type": "eos" if request.finish == "stop" else "limit"}
        if fields := request.json.get("response_fields"):
            final["timings/cache_n"] = request.cached
            return {name: final[name] for name in fields if name in final}
        return final | {"prompt": self.text(request.prompt), "timings": {"cache_n": request.cached}}

    async def _props(self, http):
        settings = {"default_generation_settings": {"n_ctx": self.context_length}}
        names = {"model_alias": self.model, "eos_token": self.vocabulary.spellings.get(self.eos, "")}
        return web.json_response(settings | names)

    async def _tokenize(self, http):
        return self.tokens((await http.json())["content"])
