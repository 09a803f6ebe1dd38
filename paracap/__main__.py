"""`python -m paracap`, which is also how launchers such as torchrun start it."""

from paracap.cli.main import main

raise SystemExit(main())
