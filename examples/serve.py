"""Serve an exported model over HTTP, and swap in a new export while requests go on."""

import argparse
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException

from hf_incremental import IncrementalError, Predictor

MAX_TEXTS = 1000


def create_app(folder: str) -> FastAPI:
    app = FastAPI()
    app.state.predictor = Predictor(folder)

    # FastAPI runs plain functions in a pool of threads, which all share the predictor.
    @app.post("/predict")
    def predict(texts: Annotated[list[str], Body(max_length=MAX_TEXTS)]) -> list[dict]:
        return app.state.predictor(texts)

    @app.post("/reload")
    def reload() -> list[str]:
        """The old model answers until the new one has loaded, and stays if that fails."""
        try:
            app.state.predictor = Predictor(folder)
        except IncrementalError as error:
            raise HTTPException(409, str(error)) from None
        return app.state.predictor.labels

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="outputs/served", help="An exported text model.")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    uvicorn.run(create_app(options.model), host="127.0.0.1", port=options.port)
