"""The routes of vLLM 0.35, written out apart from the product's own table."""

INFERENCE = """
    /v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/messages /v1/messages/count_tokens
    /v1/embeddings /v2/embed /v1/score /v1/rerank /v2/rerank /v1/decisions /v1/systemone /cohere/v2/chat
    /cohere/v2/chat/render /v1/audio/transcriptions /v1/audio/translations /invocations /pooling /classify
    /score /rerank /generative_scoring /tokenize /detokenize /v1/chat/completions/render
    /v1/completions/render /v1/messages/render /v1/responses/render /v1/chat/completions/derender
    /v1/completions/derender /inference/v1/generate /v1/responses /v1/responses/resp_1/cancel
"""
INFORMATION = """
    /v1/models /v1/responses/resp_1 /health_generate /ping /version /load /kv_event_sources /tokenizer_info
    /docs /redoc /openapi.json /static/swagger-ui.css
"""
CONTROL = """
    /inference/v1/abort_requests /v1/load_lora_adapter /v1/unload_lora_adapter /scale_elastic_ep
    /is_scaling_elastic_ep /checkpoint/prepare /checkpoint/restore /checkpoint/status /start_profile
    /stop_profile /abort_requests /v1/fault_tolerance/apply /v1/fault_tolerance/status /sleep /wake_up
    /is_sleeping /release_kv_cache_memory /pause /resume /is_paused /collective_rpc /server_info
    /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /init_weight_transfer_engine
    /shutdown_weight_transfer_engine /start_weight_update /start_draft_weight_update /finish_weight_update
    /update_weights /update_weight_version /weight_info /weight_checker /get_world_size
"""
