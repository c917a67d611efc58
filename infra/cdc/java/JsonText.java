package hawser.capture;

import com.github.shyiko.mysql.binlog.event.deserialization.ColumnType;
import com.github.shyiko.mysql.binlog.event.deserialization.json.JsonStringFormatter;
import java.math.BigDecimal;
import java.util.Base64;

/** Formats the values inside a JSON document so that MySQL reads them back as it would print them. */
class JsonText extends JsonStringFormatter {
    @Override
    public void value(double number) {
        String text = Double.toString(number);
        if (!text.contains("E")) {
            super.value(number);
            return;
        }
        // A double must keep its exponent, or 1e15 comes back as an integer.
        value(new BigDecimal(0) {
            @Override
            public String toPlainString() {
                return text;
            }
        });
    }

    @Override
    public void valueDatetime(int year, int month, int day, int hour, int minute, int second, int micros) {
        value(ExactValues.date(year, month, day) + " " + time(hour, minute, second, micros));
    }

    @Override
    public void valueTime(int hour, int minute, int second, int micros) {
        // The parser garbles a negative TIME, so the document is reported as unreadable.
        if ((hour | minute | second | micros) < 0 || hour > 838) throw new IllegalArgumentException("negative TIME");
        value(time(hour, minute, second, micros));
    }

    @Override
    public void valueOpaque(ColumnType type, byte[] bytes) {
        String encoded = Base64.getMimeEncoder(76, new byte[] {'\n'}).encodeToString(bytes);
        value("base64:type" + type.getCode() + ":" + encoded);
    }

    private static String time(int hour, int minute, int second, int micros) {
        return ExactValues.time(hour, minute, second, micros) + (micros == 0 ? ".000000" : "");
    }
}
