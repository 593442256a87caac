/* What becomes of each flag of llama-cli, llama-completion and llama-server.
 * tests/e2e/references/test_llama_flags.py checks this table against llama.cpp's documentation. */
#include "runtime/programs/common/llama_flags.h"

/* Each macro fills the members that its kind of row always has. A row may name further ones after it. */
#define MAPPED(list, count, flag)                                                                            \
    .names = (list), .treatment = LLAMA_MAPPED, .values = (count), .ours = (flag)
#define SPECIAL(list, count, how) .names = (list), .treatment = (how), .values = (count)
#define DEFAULT(list) .names = (list), .treatment = LLAMA_DEFAULT
#define IGNORED(list, count) .names = (list), .treatment = LLAMA_IGNORED, .values = (count)
#define REFUSED(list, count, why)                                                                            \
    .names = (list), .treatment = LLAMA_REFUSED, .values = (count), .advice = (why)

#define NO_SAMPLER "this sampler is not implemented"
#define NO_ADAPTERS "adapters and control vectors are not implemented; merge them into the model"
#define NO_TOOLS "the server runs no tools; let the client run them"
#define NO_TLS "there is no TLS; put a reverse proxy in front"
#define NO_EMBEDDINGS "embeddings and reranking are not implemented"
#define NAME_THE_MODEL "name a file with -m, or a repository with -hf"

const LlamaFlag llama_flag_table[] = {
    /* Flags that we have too. Those with the same spelling need a row only for their variable. */
    {MAPPED("-m --model", 1, "--model"), .variable = "MODEL"},
    {MAPPED("-hf -hfr --hf-repo", 1, "--hf-repo"), .variable = "HF_REPO"},
    {MAPPED("-t --threads", 1, "--threads"), .variable = "THREADS"},
    {MAPPED("-c --ctx-size", 1, "--ctx-size"), .variable = "CTX_SIZE"},
    {MAPPED("-b --batch-size", 1, "--batch-size"), .variable = "BATCH"},
    {MAPPED("-n --predict --n-predict", 1, "--n-predict"), .variable = "N_PREDICT"},
    {MAPPED("-dev --device", 1, "--device"), .variable = "DEVICE"},
    {MAPPED("-ngl --gpu-layers --n-gpu-layers", 1, "--n-gpu-layers"), .variable = "N_GPU_LAYERS"},
    {MAPPED("-cmoe --cpu-moe", 0, "--cpu-moe"), .variable = "CPU_MOE"},
    {MAPPED("--temperature --temp", 1, "--temp"), .variable = "TEMPERATURE"},
    {MAPPED("--top-k", 1, "--top-k"), .variable = "TOP_K"},
    {MAPPED("--top-p", 1, "--top-p"), .variable = "TOP_P"},
    {MAPPED("--min-p", 1, "--min-p"), .variable = "MIN_P"},
    {MAPPED("--repeat-penalty", 1, "--repeat-penalty"), .variable = "REPEAT_PENALTY"},
    {MAPPED("--presence-penalty", 1, "--presence-penalty"), .variable = "PRESENCE_PENALTY"},
    {MAPPED("--frequency-penalty", 1, "--frequency-penalty"), .variable = "FREQUENCY_PENALTY"},
    {MAPPED("--rope-scale", 1, "--rope-scale"), .variable = "ROPE_SCALE"},
    {MAPPED("--rope-freq-base", 1, "--rope-freq-base"), .variable = "ROPE_FREQ_BASE"},
    {MAPPED("--rope-freq-scale", 1, "--rope-freq-scale"), .variable = "ROPE_FREQ_SCALE"},
    {MAPPED("--yarn-orig-ctx", 1, "--yarn-orig-ctx"), .variable = "YARN_ORIG_CTX"},
    {MAPPED("--yarn-beta-fast", 1, "--yarn-beta-fast"), .variable = "YARN_BETA_FAST"},
    {MAPPED("--yarn-beta-slow", 1, "--yarn-beta-slow"), .variable = "YARN_BETA_SLOW"},
    {MAPPED("--reasoning-effort", 1, "--reasoning-effort"), .variable = "REASONING_EFFORT"},
    {MAPPED("--chat-template-kwargs", 1, "--chat-template-kwargs"), .variable = "CHAT_TEMPLATE_KWARGS"},
    {MAPPED("--chat-template-file", 1, "--chat-template-file"), .variable = "CHAT_TEMPLATE_FILE"},
    {MAPPED("--rope-scaling", 1, "--rope-scaling"), .variable = "ROPE_SCALING_TYPE"},
    {MAPPED("-rea --reasoning", 1, "--reasoning"), .variable = "REASONING"},
    {MAPPED("--reasoning-budget", 1, "--reasoning-budget"), .variable = "THINK_BUDGET"},
    {MAPPED("--usage", 0, "--help")},
    {MAPPED("-cl --cache-list", 0, "--cache-list")},
    {MAPPED("-bf --binary-file", 1, "--file"), .program = LLAMA_CLI},
    {MAPPED("-if --interactive-first", 0, "--interactive"), .program = LLAMA_CLI},
    {MAPPED("--host", 1, "--host"), .variable = "HOST", .program = LLAMA_SERVER},
    {MAPPED("--port", 1, "--port"), .variable = "PORT", .program = LLAMA_SERVER},
    {MAPPED("--api-key-file", 1, "--api-key-file"), .variable = "API_KEY_FILE", .program = LLAMA_SERVER},
    {MAPPED("-a --alias", 1, "--alias"), .variable = "ALIAS", .program = LLAMA_SERVER},
    {MAPPED("-np --parallel", 1, "--parallel"), .variable = "N_PARALLEL", .program = LLAMA_SERVER},
    {MAPPED("--models-dir", 1, "--models-dir"), .variable = "MODELS_DIR", .program = LLAMA_SERVER},
    {SPECIAL("-ctk --cache-type-k", 1, LLAMA_KEY_TYPE), .ours = "--kv-type", .variable = "CACHE_TYPE_K"},
    {SPECIAL("-ctv --cache-type-v", 1, LLAMA_VALUE_TYPE), .ours = "--kv-type", .variable = "CACHE_TYPE_V"},
    {SPECIAL("-hff --hf-file", 1, LLAMA_HF_FILE), .ours = "--model", .variable = "HF_FILE"},
    {SPECIAL("-hft --hf-token", 1, LLAMA_HF_TOKEN)},
    {SPECIAL("--offline", 0, LLAMA_OFFLINE), .variable = "OFFLINE"},
    {SPECIAL("--cors-origins", 1, LLAMA_ORIGINS), .ours = "--allow-origin", .variable = "CORS_ORIGINS",
     .program = LLAMA_SERVER},

    /* What always happens here. */
    {DEFAULT("--jinja --no-warmup --no-context-shift --no-escape -st --single-turn --no-display-prompt"
             " --show-timings --metrics -cb --cont-batching -kvu --kv-unified --cache-prompt "
             "--prefill-assistant --no-skip-chat-parsing --ui --webui --no-mmproj --no-mmproj-auto "
             "-no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy")},

    /* Threads, batches, and how llama.cpp loads and places weights. */
    {IGNORED("-tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb "
             "--cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch "
             "--numa -ub --ubatch-size -lm --load-mode -lzm --lazy-mode --rpc -ot --override-tensor "
             "-ncmoe --n-cpu-moe --moe-cache-mib --moe-cache-cpu-share -ncffn --n-cpu-ffn -sm "
             "--split-mode -ts --tensor-split -mg --main-gpu -fit --fit -fitt --fit-target -fitc "
             "--fit-ctx",
             1)},
    {IGNORED("--mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io -kvo --kv-offload -nkvo "
             "--no-kv-offload --repack -nr --no-repack --no-host --op-offload --no-op-offload "
             "--check-tensors --warmup -bs --backend-sampling",
             0)},
    {IGNORED("-fa --flash-attn", LLAMA_OPTIONAL_VALUE)},
    {IGNORED("-np --parallel", 1), .program = LLAMA_CLI},

    /* How llama.cpp keeps and reuses its KV cache. */
    {IGNORED("--keep -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -cram "
             "--cache-ram --cache-reuse -sps --slot-prompt-similarity --slot-save-path "
             "--kv-unified-per-slot --prompt-cache -dt --defrag-thold",
             1)},
    {IGNORED("--swa-full -no-kvu --no-kv-unified --cache-idle-slots --no-cache-idle-slots "
             "--no-cache-prompt -nocb --no-cont-batching --prompt-cache-all --prompt-cache-ro",
             0)},

    /* Speculative decoding. Our own drafting is exact and on by default, so these could only change the
       speed. */
    {SPECIAL("--spec-draft-model -md --model-draft", 1, LLAMA_DRAFT_MODEL), .variable = "SPEC_DRAFT_MODEL"},
    {IGNORED("--spec-type --spec-draft-hf -hfd -hfrd "
             "--hf-repo-draft --spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd"
             " --threads-batch-draft --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range"
             " -Crd --cpu-range-draft --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio "
             "--prio-draft --spec-draft-poll --poll-draft --spec-draft-cpu-mask-batch -Cbd "
             "--cpu-mask-batch-draft --spec-draft-cpu-strict-batch --cpu-strict-batch-draft "
             "--spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch --poll-batch-draft",
             1)},
    {IGNORED("--spec-draft-type-k -ctkd --cache-type-k-draft --spec-draft-type-v -ctvd "
             "--cache-type-v-draft --spec-draft-override-tensor -otd --override-tensor-draft "
             "--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft --spec-draft-device "
             "-devd --device-draft --spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft -cd "
             "--ctx-size-draft --spec-draft-n-max --spec-draft-n-min --spec-draft-n-ubatch "
             "--spec-draft-p-split --draft-p-split --spec-draft-p-min --draft-p-min "
             "--spec-draft-sampling --draft-n --draft-max --draft-min --draft-n-min",
             1)},
    {IGNORED("-lcs --lookup-cache-static -lcd --lookup-cache-dynamic --spec-ngram-mod-n-min "
             "--spec-ngram-mod-n-max --spec-ngram-mod-n-match --spec-ngram-size-n --spec-ngram-size-m "
             "--spec-ngram-min-hits --spec-ngram-simple-size-n --spec-ngram-simple-size-m "
             "--spec-ngram-simple-min-hits --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m "
             "--spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m "
             "--spec-ngram-map-k4v-min-hits",
             1)},
    {IGNORED("--spec-default --spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-draft-backend-sampling"
             " --no-spec-draft-backend-sampling",
             0)},

    /* Logs and the look of the terminal. */
    {IGNORED("--log-file --log-colors --log-prompts-dir -lv --verbosity --log-verbosity -ptc "
             "--print-token-count",
             1)},
    {IGNORED("-v --verbose --log-verbose --log-disable --log-jsonl --no-log-jsonl --log-prefix "
             "--no-log-prefix --log-timestamps --no-log-timestamps --perf --no-perf --no-show-timings "
             "--verbose-prompt --display-prompt --simple-io -mli --multiline-input",
             0)},
    {IGNORED("-co --color", LLAMA_OPTIONAL_VALUE)},

    /* The details of llama-server's HTTP service and page. */
    {IGNORED("-to --timeout --sse-ping-interval --threads-http --cors-methods --cors-headers --tags "
             "--ui-config --webui-config --ui-config-file --webui-config-file --models-max "
             "--models-memory-margin",
             1),
     .program = LLAMA_SERVER},
    {IGNORED("--reuse-port --cors-credentials --no-cors-credentials --props --slots --no-slots --no-ui"
             " --no-webui --models-autoload --no-models-autoload",
             0),
     .program = LLAMA_SERVER},

    /* Settings of features that are refused below, or in each request. Alone they change no answer. */
    {IGNORED("--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker "
             "--xtc-threshold --adaptive-decay --dynatemp-exp --mirostat-lr --mirostat-ent -gaw "
             "--grp-attn-w --pooling --embd-normalize --tools-runtime --connect-code --tts-lang "
             "--tts-voice -mm --mmproj -mmu --mmproj-url -mmdev --mmproj-device --image-min-tokens "
             "--image-max-tokens --mtmd-batch-max-tokens --video-fps --video-timestamp-interval "
             "--video-ffmpeg-dir --media-path",
             1)},
    {IGNORED("--mmproj-auto --mmproj-offload --no-mmproj-offload --media-allow-private-urls "
             "--ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools "
             "--lora-init-without-apply --spm-infill --no-reasoning-preserve",
             0)},
    {IGNORED("--control-vector-layer-range", 2)},

    /* Samplers. */
    {REFUSED("--dry-multiplier --xtc-probability --dynatemp-range --mirostat", 1, NO_SAMPLER),
     .harmless = "0"},
    {REFUSED("--typical --typical-p", 1, NO_SAMPLER), .harmless = "1"},
    {REFUSED("--top-nsigma --top-n-sigma", 1, NO_SAMPLER), .harmless = "-1 0"},
    {REFUSED("--adaptive-target", 1, NO_SAMPLER), .harmless = "-1"},
    {REFUSED("--samplers", 1, "the order is always penalties, top-k, top-p, min-p, temperature"),
     .harmless = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"},
    {REFUSED("--sampler-seq --sampling-seq", 1,
             "the order is always penalties, top-k, top-p, min-p, temperature"),
     .harmless = "edskypmxt"},
    {REFUSED("-l --logit-bias", 1, "send logit_bias in each request"), .program = LLAMA_SERVER},
    {REFUSED("-r --reverse-prompt", 1, "send stop in each request"), .program = LLAMA_SERVER},
    {REFUSED("--grammar --grammar-file -j --json-schema -jf --json-schema-file", 1,
             "send grammar or response_format in each request"),
     .program = LLAMA_SERVER},
    {REFUSED("--spec-synth-len", 1, "drafts are always checked"), .variable = "SPEC_SYNTH_LEN"},
    {REFUSED("--spec-synth-rates", 1, "drafts are always checked"), .variable = "SPEC_SYNTH_RATES"},

    /* The model and its context. */
    {REFUSED("--lora --lora-scaled --control-vector --control-vector-scaled", 1, NO_ADAPTERS)},
    {REFUSED("--override-kv", 1,
             "metadata cannot be overridden; for a longer context, use -c and --rope-scaling")},
    {REFUSED("--yarn-ext-factor", 1, "YaRN is on or off; use --rope-scaling"), .variable = "YARN_EXT_FACTOR",
     .harmless = "-1 1"},
    {REFUSED("--yarn-attn-factor", 1, "the magnitude follows from --rope-scale"),
     .variable = "YARN_ATTN_FACTOR", .harmless = "-1 1"},
    {REFUSED("-gan --grp-attn-n", 1, "use --rope-scaling for a longer context"), .variable = "GRP_ATTN_N",
     .program = LLAMA_CLI, .harmless = "1"},
    {REFUSED("--context-shift", 0, "a reply stops at the end of the context; raise -c"),
     .variable = "CONTEXT_SHIFT"},
    {REFUSED("-mu --model-url", 1, NAME_THE_MODEL), .variable = "MODEL_URL"},
    {REFUSED("-dr --docker-repo", 1, NAME_THE_MODEL), .variable = "DOCKER_REPO"},
    {REFUSED("--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default"
             " --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
             "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
             0, NAME_THE_MODEL)},
    {REFUSED("--ple --shard", 1, "put or link all parts of the model in one folder"), .variable = "SHARD"},

    /* The prompt and the reply. */
    {REFUSED("--chat-template", 1, "use --chat-template-file"), .variable = "CHAT_TEMPLATE"},
    {REFUSED("--no-jinja", 0, "the model's Jinja template is always used"), .variable = "JINJA"},
    {REFUSED("--reasoning-format", 1, "thinking always comes apart from the answer"), .variable = "THINK",
     .harmless = "auto deepseek"},
    {REFUSED("--skip-chat-parsing", 0, "thinking and tool calls always come apart from the answer"),
     .variable = "SKIP_CHAT_PARSING"},
    {REFUSED("--reasoning-budget-message", 1, "thinking is ended without a message"),
     .variable = "THINK_BUDGET_MESSAGE"},
    {REFUSED("--reasoning-preserve", 0, "set the template's own variable with --chat-template-kwargs"),
     .variable = "REASONING_PRESERVE"},
    {REFUSED("--no-prefill-assistant", 0, "a final message of the assistant's is always continued"),
     .variable = "PREFILL_ASSISTANT", .program = LLAMA_SERVER},
    {REFUSED("-sp --special", 0, "control tokens are never printed")},
    {REFUSED("-e --escape", 0, "backslashes are not escapes; let the shell expand them, as in $'a\\nb'")},
    {REFUSED("--in-prefix --in-suffix", 1, "use --chat-template-file"), .program = LLAMA_CLI},
    {REFUSED("--in-prefix-bos", 0, "use --chat-template-file"), .program = LLAMA_CLI},
    {REFUSED("--image --audio --video", 1, "only text is read"), .program = LLAMA_CLI},
    {REFUSED("-o --output --output-file", 1, "redirect stdout"), .program = LLAMA_CLI},
    {REFUSED("--server-base", 1, "offload-run loads the model itself; use -m"), .program = LLAMA_CLI},
    {REFUSED("--list-devices", 0, "offload-run --self-test describes the GPU")},
    {REFUSED("--completion-bash", 0, "the completions are installed with the programs")},

    /* Services. To ignore one of these could leave a server more open than its owner believes. */
    {REFUSED("--ssl-key-file", 1, NO_TLS), .variable = "SSL_KEY_FILE", .program = LLAMA_SERVER},
    {REFUSED("--ssl-cert-file", 1, NO_TLS), .variable = "SSL_CERT_FILE", .program = LLAMA_SERVER},
    {REFUSED("--api-prefix", 1, "put a reverse proxy in front"), .variable = "API_PREFIX",
     .program = LLAMA_SERVER},
    {REFUSED("--path", 1, "only the built-in page is served"), .variable = "STATIC_PATH",
     .program = LLAMA_SERVER},
    {REFUSED("--embedding --embeddings", 0, NO_EMBEDDINGS), .variable = "EMBEDDINGS",
     .program = LLAMA_SERVER},
    {REFUSED("--rerank --reranking", 0, NO_EMBEDDINGS), .variable = "RERANKING", .program = LLAMA_SERVER},
    {REFUSED("--tools", 1, NO_TOOLS), .variable = "TOOLS", .program = LLAMA_SERVER},
    {REFUSED("--mcp-servers-config", 1, NO_TOOLS), .variable = "MCP_SERVERS_CONFIG", .program = LLAMA_SERVER},
    {REFUSED("--mcp-servers-json", 1, NO_TOOLS), .variable = "MCP_SERVERS_JSON", .program = LLAMA_SERVER},
    {REFUSED("-ag --agent", 0, NO_TOOLS), .variable = "AGENT", .program = LLAMA_SERVER},
    {REFUSED("--ui-mcp-proxy --webui-mcp-proxy", 0, NO_TOOLS), .variable = "UI_MCP_PROXY",
     .program = LLAMA_SERVER},
    {REFUSED("--connect", 0, "the server only listens on --host"), .variable = "CONNECT",
     .program = LLAMA_SERVER},
    {REFUSED("--models-preset", 1, "all models take the flags of the command line"),
     .variable = "MODELS_PRESET", .program = LLAMA_SERVER},
    {0},
};
