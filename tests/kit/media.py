"""Small files to attach."""

import io
import random

from PIL import Image

PDF = b"%PDF-1.4\n1 0 obj<<>>endobj\ntrailer<<>>\n%%EOF\n"


def picture(width=8, height=8, kind="PNG", seed=0):
    noise = random.Random(seed).randbytes(width * height * 3)
    Image.frombytes("RGB", (width, height), noise).save(data := io.BytesIO(), kind)
    return data.getvalue()
