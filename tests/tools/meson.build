executable('hub-driver', 'hub_driver.c', dependencies: internal)
