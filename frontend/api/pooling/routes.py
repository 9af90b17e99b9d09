"""The routes for embeddings, reranking and scores."""

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest

from ...asgi.schemas import Schemas
from ..service import Service
from .embeddings import EmbeddingList, EmbeddingRequest, NativeEmbeddingRequest
from .rerank import Ranking, RerankRequest
from .score import ScoreList, ScoreRequest


def add_routes(app: FastAPI, service: Service, schemas: Schemas) -> None:
    @app.post("/v1/embeddings", openapi_extra=schemas.operation(EmbeddingList, EmbeddingRequest))
    async def embeddings(http: HttpRequest) -> Response:
        """A vector for each input, given as text or as token ids, or for a chat."""
        return await service.pool(http, EmbeddingRequest.decode)

    @app.post("/embedding", include_in_schema=False)
    @app.post("/embeddings", include_in_schema=False)
    async def native_embeddings(http: HttpRequest) -> Response:
        """A vector for each input, in llama.cpp's dialect."""
        return await service.pool(http, NativeEmbeddingRequest.decode)

    @app.post("/v1/rerank", openapi_extra=schemas.operation(Ranking, RerankRequest))
    @app.post("/v2/rerank", include_in_schema=False)
    @app.post("/v1/reranking", include_in_schema=False)
    @app.post("/rerank", include_in_schema=False)
    @app.post("/reranking", include_in_schema=False)
    async def rerank(http: HttpRequest) -> Response:
        """Sorts documents by how well they answer a query. `/v2/rerank` and `/rerank` are the same."""
        return await service.pool(http, RerankRequest.decode)

    @app.post("/v1/score", openapi_extra=schemas.operation(ScoreList, ScoreRequest))
    @app.post("/score", include_in_schema=False)
    async def score(http: HttpRequest) -> Response:
        """Scores pairs of texts: by a reranker, or by the cosine of an embedder's vectors. `/score` is the same."""
        return await service.pool(http, ScoreRequest.decode)
