executable('hub-driver', 'hub_driver.c', dependencies: internal)
executable('demo-model', 'demo_model.c', include_directories: root)
executable('text-driver', 'text_driver.c', dependencies: internal)
executable('decode-driver', 'decode_driver.c', dependencies: internal)
