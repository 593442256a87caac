sources += files(
  'forecast.c',
  'history.c',
  'learner.c',
  'pinned_ram.c',
  'policy.c',
  'profile.c',
  'residency.c',
)
sources += files(
  'arena.c',
  'expert_cache.c',
  'hints.c',
  'layout.c',
  'loader.c',
  'precision.c',
  'prefetch.c',
  'slots.c',
  'upper_tier.c',
  'vram_cache.c',
  'vram_link.c',
  'vram_share.c',
  'warming.c',
)
