"""`python -m tests.support.langchain_app URL CHAT EMBED RERANK QUESTION FACT...`: retrieval, by each of two APIs.

It is a process of its own, since LangChain has no way to close its clients.
"""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


def main(url, chat_model, embedder, reranker, question, *facts):
    by_openai = {"base_url": f"{url}/v1", "api_key": "none"}
    rerank = CohereRerank(model=reranker, base_url=url, cohere_api_key="none", top_n=1).compress_documents
    for embeddings, chat in [
        (
            OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **by_openai),
            ChatOpenAI(model=chat_model, max_tokens=30, seed=1, **by_openai),
        ),
        (
            OllamaEmbeddings(model=embedder, base_url=url, validate_model_on_init=True),
            ChatOllama(model=chat_model, base_url=url, num_predict=30, seed=1),
        ),
    ]:
        found = InMemoryVectorStore.from_texts([*facts], embeddings).similarity_search(question, k=2)
        (best,) = rerank(found[::-1], question)
        answer = chat.invoke(f"{best.page_content} {question}").content
        print(json.dumps([sorted(each.page_content for each in found), best.page_content, answer]))


if __name__ == "__main__":
    main(*sys.argv[1:])
