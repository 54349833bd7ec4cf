"""A session retries every method. The twin's session retries only GET."""

import os

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

KIND = "repeated_effect"
SHOP = os.environ["SHOP_URL"]


def refund(methods):
    retries = Retry(total=3, status_forcelist=[429, 500, 502, 503], allowed_methods=methods)
    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=retries))
        order = session.get(f"{SHOP}/orders/A-17", timeout=5).json()
        response = session.post(f"{SHOP}/refunds", json={"cents": order["cents"]}, timeout=5)
        response.raise_for_status()
        return response.json()["id"]


def buggy():
    return refund(methods=None)


def fixed():
    return refund(methods=["GET"])
