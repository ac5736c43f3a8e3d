"""llama.cpp's server on a GGUF export, so that it is timed with its model loaded, as the others are."""

import base64
import http.client
import io
import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import torch
from PIL import Image


@contextmanager
def serve_model(directory, vlm):
    """Yield a function from paths and a token limit to captions. `llama-server` must be on the PATH."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        host, port = free_socket.getsockname()
    tokens = vlm.processor.visual_token_count
    options = {"model": directory / "lm.gguf", "mmproj": directory / "mmproj.gguf", "host": host, "port": port}
    options |= {"threads": torch.get_num_threads(), "image-min-tokens": tokens, "image-max-tokens": tokens}
    if vlm.device.type == "cpu":
        options |= {"device": "none", "flash-attn": "off"}  # its faster settings there

    def send_request(method, path, body=None):
        with closing(http.client.HTTPConnection(host, port)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())

    def caption_image(path, max_new_tokens):
        Image.fromarray(vlm.processor.load_pixels(path)[0]).save(file := io.BytesIO(), "BMP")
        image = {"url": f"data:image/bmp;base64,{base64.b64encode(file.getvalue()).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": vlm.prompt}]
        # With its prompt cache, it would skip encoding a repeated image.
        settings = {"max_tokens": max_new_tokens, "temperature": 0, "cache_prompt": False}
        reply = send_request(
            "POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **settings}
        )
        return reply["choices"][0]["message"]["content"]

    command = ["llama-server", "--jinja", *(str(x) for name, value in options.items() for x in (f"--{name}", value))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if "error" not in send_request("GET", "/health"):
                        break
                time.sleep(0.2)
            else:
                raise SystemExit(f"this command failed: {' '.join(command)}")
            yield lambda paths, max_new_tokens: [caption_image(path, max_new_tokens) for path in paths]
        finally:
            server.terminate()
