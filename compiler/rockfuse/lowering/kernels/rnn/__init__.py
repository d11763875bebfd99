"""The kernel of a `rock.rnn`."""
