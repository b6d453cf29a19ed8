mode: head
