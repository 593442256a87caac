page_source = custom_target('server-page', input: 'page.html', output: 'page.c', capture: true,
  command: [find_program('embed'), 'server_page', '@INPUT@'])

# From a request's bytes to its prompt, and from pieces to a reply's bytes: none of it needs a socket.
api_sources = files(
  'anthropic.c',
  'blob.c',
  'body.c',
  'messages.c',
  'openai_read.c',
  'openai_write.c',
  'problem.c',
  'reply.c',
  'request.c',
  'responses_read.c',
  'responses_write.c',
)
serve_sources = [page_source, files(
  'access.c',
  'engine.c',
  'exchange.c',
  'generate.c',
  'history.c',
  'http.c',
  'listen.c',
  'prefix.c',
  'queue.c',
  'routes.c',
  'serve.c',
  'serve_flags.c',
  'status.c',
  'store.c',
  'store_folder.c',
)]
