"""Books a trip, in a way that survives a crash and can be rolled back.

After a crash, a resume must know whether an interrupted effect happened. The flight and the payment
are safe to repeat with the same idempotency key. The hotel booking and the email can be looked up.
If one booking fails, the others are cancelled. Set BOOKING_URL to the booking service's address.
"""

import os

import httpx

import runback

service = httpx.Client(base_url=os.environ["BOOKING_URL"])


def send(path, **fields):
    headers = {"idempotency-key": runback.current().key}
    return service.post(path, json=fields, headers=headers).raise_for_status().json()


def cancel(call):
    # An interrupted call has no result, so the booking is identified by its key.
    send("/cancel", of=call.key)


def look_up(call):
    answer = service.get(f"/bookings/{call.key}")
    return runback.NOT_DONE if answer.status_code == 404 else answer.raise_for_status().json()


@runback.step
def quote(city):
    return service.get(f"/quotes/{city}").json()["cents"]


@runback.effect(undo=cancel, idempotent=True)
def book_flight(city):
    return send("/flight", city=city)


@runback.effect(undo=cancel, settle=look_up)
def book_hotel(city):
    return send("/hotel", city=city)


@runback.effect(undo=cancel, idempotent=True)
def pay(cents):
    return send("/payment", cents=cents)


@runback.effect(settle=look_up)
def send_email(text):
    return send("/email", text=text)


@runback.agent
def trip(city):
    cents = runback.checkpoint("quoted", {"cents": quote(city)})["cents"]
    with runback.attempt():
        booked = [book_flight(city)["kind"], book_hotel(city)["kind"], pay(cents)["kind"]]
    try:
        send_email(f"Booked: {', '.join(booked)}")
    except (httpx.HTTPError, ValueError):
        print("The trip is booked, but the email may not have been sent.")
    return len(booked)


if __name__ == "__main__":
    print(trip("Lisbon"))
