"""A Django project. From this folder:

python manage.py migrate --run-syncdb
celery -A shop worker
python manage.py shell -c "from shop.views import top_up; top_up(1, 50)"
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
