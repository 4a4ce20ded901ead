import java.io.IOException;
import java.net.Socket;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.TimeUnit;

/** The group under test, and the way to make things happen to it. */
final class Stage {
    static final List<String> SERVERS = List.of(System.getenv("SERVERS").split(","));

    private Stage() {}

    static void direct(String command) throws IOException {
        String[] address = System.getenv("DIRECTOR").split(":");
        try (Socket director = new Socket(address[0], Integer.parseInt(address[1]))) {
            director.getOutputStream().write((command + "\n").getBytes());
            same((int) '.', director.getInputStream().read());
        }
    }

    static void same(Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            throw new AssertionError("\nexpected " + expected + "\n but got " + actual);
        }
    }

    static void next(BlockingQueue<String> events, String... expected) throws InterruptedException {
        for (String event : expected) {
            same(event, events.poll(60, TimeUnit.SECONDS));
        }
    }
}
